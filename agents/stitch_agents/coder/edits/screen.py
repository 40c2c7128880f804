"""Refuses code from a model that could reach outside its own tensors by name.

A reply never changes Python. But its host code runs in the process that counts PyTorch's
operators, so it must not be able to call PyTorch, the interpreter, the loader or the system.
"""

import ctypes
import re
from collections.abc import Collection, Iterable, Sequence

from stitch_agents.coder.edits.program import RefusedError
from stitch_runtime.source.definitions import Definition, definitions, masked

_GAP = r"(?:\s|/\*.*?\*/)*"
_READS_FILE = re.compile(rf"(?:#|%:){_GAP}(?:include|import|embed)[^\n]*", re.DOTALL)
_INCLUDE = re.compile(r'#include\s*(<\w[\w/]*(?:\.\w+)?>|"(?:\w+/){0,2}\w+\.cuh")\s*(?://.*)?')
_FORBIDDEN = re.compile(  # each could hide a name or a brace from these checks
    r"##|%:|<%|%>|\\[uU]|\b(?:_Pragma|__CONCAT\w*|\w*(?:BEGIN|END)_(?:DECLS|NAMESPACE|EXTERN)\w*"
    r"|\w*NAMESPACE\w*_(?:BEGIN|END))\b"
)
_DIRECTIVE = re.compile(r"#\s*(\w*)[ \t]*(\w*)([^\n]*)")
_ASSEMBLY = re.compile(r"\b(?:asm|__asm|__asm__)\b")

_MATH = (
    "a?(sin|cos|tan)h?|sincos|atan2|exp(2|10|m1)?|log(2|10|1p|b)?|pow|sqrt|cbrt|hypot|erfc?|[lt]gamma"
    "|ceil|floor|trunc|l*round|l*rint|nearbyint|f(abs|ma|max|min|mod|dim)|remainder|copysign"
    "|ldexp|frexp|modf|scalbn|nextafter"
)
_HARMLESS = re.compile(
    rf"({_MATH})f?|mem(cpy|move|set|cmp|chr)|str(len|cmp)|v?snprintf|__(mem|v?sn)\w+_chk"
    r"|(__)?(cuda|cublas|cudnn)[A-Z]\w+|stitch(_host)?::.*|operator (new|delete).*"
    r"|__cxa_\w+|__gxx_personality_v0|_Unwind_Resume|__stack_chk_fail|__tls_get_addr|__dso_handle"
    r"|__libc_single_threaded|_GLOBAL_OFFSET_TABLE_|__(fatbin|nv_)\w+|abort|atexit|__assert_fail"
    r"|(typeinfo|vtable) for (__cxxabiv1::\w+|std::(\w+_error|exception|bad_\w+|invalid_argument))"
    r"|std::(__throw_\w+|terminate|\w+_error::|exception::|bad_\w+::|invalid_argument::|_Rb_tree_"
    r"|allocator<|__cxx11::basic_string<|_Sp_|ios_base::Init::).*"
)
_SHIM = re.compile(r"(get|set|make|swap)context|getenv")

_LAUNCH_WORDS = re.compile(
    "auto|bool|break|case|const|constexpr|default|double|else|false|float[24]?|for|if|inline|int"
    "|u?int(32|64|ptr)_t|long|nullptr|return|size_t|sizeof|(static|reinterpret)_cast|switch|true"
    "|unsigned|void|while|dim3|[xyz]|half2|__half|std|min|max|ceil|sqrtf|cudaFuncSetAttribute"
    r"|cuda(Func|Dev)Attr\w+|cudaGet(LastError|Device)|cudaMemsetAsync|cudaDeviceGetAttribute"
    "|sizes?|stride|dim|numel|options|(is_)?contiguous|data_ptr|empty(_like)?|TORCH_CHECK"
    "|__(device|constant)__|static|struct"
)
_WORD = re.compile(r"(\bdim3\s+|::\s*|\.\s*|->\s*)?\b([A-Za-z_]\w*)\s*(\(|::)?")
_LOCAL = re.compile(
    r"\b(?:int|long|unsigned|bool|float|auto|dim3|\w+_t)\s+([a-z]\w*|[A-Z][A-Z\d_]*)\s*[=({;,)]"
)


def read_code(code: str) -> tuple[list[str], list[Definition]]:
    """What a reply includes, as `<name>` or `"name"`, and its other pieces."""
    code = re.sub(r"\\[^\S\n]*\n", " ", re.sub(r"\r\n?", "\n", code))
    if "\0" in code or re.search("[\ud800-\udfff]", code):
        raise RefusedError("The code holds characters that are not text.")
    for line in (found[0].strip() for found in _READS_FILE.finditer(code)):
        if not _INCLUDE.fullmatch(line):
            raise RefusedError(f"Only system and support headers can be included, not: {line[:80]}")
    if found := _FORBIDDEN.search(masked(code)) or re.search(r'\bR"\w*\(|\.incbin', code):
        raise RefusedError(f"The code may not use {found[0]}.")
    for kind, word, rest in _DIRECTIVE.findall(masked(code)):
        is_macro = kind in ("define", "undef") and not word.startswith("_")
        is_allowed = kind == "include" or is_macro or (kind, word) == ("pragma", "unroll")
        if not is_allowed or rest.count("{") != rest.count("}"):
            raise RefusedError(f"The code may not use #{kind} {word}.")
    includes, pieces = [], []
    for piece in definitions(code):
        if included := _INCLUDE.fullmatch(piece.text[len(piece.lead) :].strip()):
            includes.append(included[1])
        elif piece.opens_or_closes_scope:
            if not re.fullmatch(r"namespace\s*\{|\}", piece.code):
                raise RefusedError("Write definitions at the top level, outside any namespace.")
        elif _ASSEMBLY.search(piece.code) and not piece.is_device_code:
            raise RefusedError(
                "Inline assembly is allowed only in __device__ functions and kernels."
            )
        elif piece.code.count("{") != piece.code.count("}"):
            raise RefusedError(f"The braces of {piece.name or 'the last definition'} do not match.")
        elif piece.code:
            pieces.append(piece)
    return includes, pieces


def foreign_symbols(needed: Iterable[str], on_host: bool) -> list[str]:
    """Those of a compiled program's undefined symbols that launching kernels does not call for."""
    return sorted(
        name
        for name in needed
        if not (_HARMLESS.fullmatch(name) or (on_host and _SHIM.fullmatch(name)))
    )


def _is_exported(name: str) -> bool:
    return hasattr(ctypes.CDLL(None), name) or name.startswith("Py")


def host_words(pieces: Iterable[Definition]) -> frozenset[str]:
    host = (piece for piece in pieces if not piece.is_device_code)
    return frozenset(word for piece in host for word in re.findall(r"\w+", piece.code))


def check_host_words(
    new: Sequence[Definition], old: Sequence[Definition], users: Collection[str]
) -> None:
    """For the user's own CUDA, which is built by their own code, and may be linked with PyTorch.

    Its host code may use the user's own words, those of a launch, and names that it declares.
    """
    host = [piece for piece in (*old, *new) if not piece.is_device_code]
    values = {piece.name for piece in (*old, *new) if piece.is_kernel or piece.code[:1] == "#"}
    values |= {name for piece in host for name in _LOCAL.findall(piece.code)}
    functions = {piece.name for piece in host if (piece.name or "").startswith("launch_")}
    for piece in new:
        if re.fullmatch(r"#define +[A-Z][A-Z\d_]* +\d+", piece.code):
            continue
        if re.search(r"#(?!\s*pragma)", piece.code):
            raise RefusedError("Use constexpr and functions in place of macros.")
        for found in () if piece.is_device_code else _WORD.finditer(piece.code):
            before, word, after = (found[1] or "").strip(), found[2], found[3]
            is_plain = before in ("", "dim3") and after != "::" and not _is_exported(word)
            is_own = word in functions or (word in values and (after != "(" or before == "dim3"))
            if not (word in users or _LAUNCH_WORDS.fullmatch(word) or (is_plain and is_own)):
                raise RefusedError(
                    f"Host code may only size and launch kernels, and {piece.name or 'it'} uses "
                    f"{word}. If that is your variable, give it a longer name and a plain type."
                )
