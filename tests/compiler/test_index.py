"""Simplified integer expressions must mean what plain integers do."""

import itertools
import operator

from hypothesis import given, settings
from hypothesis import strategies as st

from stitch_compiler.emit.cpp import Indices
from stitch_compiler.ir.index import Index, Size, Var, larger, recombine, smaller

N = Size("n", 4)
A, B, C = Var("a", Index.of(6)), Var("b", Index.of(4)), Var("c", Index.of(N))
a, b, c, n = map(Index.of, (A, B, C, N))


def combine(parts):
    divisors = st.sampled_from([2, 3, 4, 8, 12, 24, N])
    return st.one_of(
        st.tuples(st.sampled_from(["add", "sub", "min", "max"]), parts, parts),
        st.tuples(st.sampled_from(["mul", "floordiv", "mod"]), parts, divisors),
    )


TREES = st.recursive(st.sampled_from([A, B, C, N]) | st.integers(-9, 9), combine, max_leaves=8)


def compute(tree, leaf, least, most):
    if not isinstance(tree, tuple):
        return leaf(tree)
    function = {"min": least, "max": most}.get(tree[0]) or getattr(operator, tree[0])
    return function(*(compute(part, leaf, least, most) for part in tree[1:]))


@settings(max_examples=300)
@given(TREES)
def test_simplification_and_ranges_agree_with_integers(tree):
    index = recombine(compute(tree, Index.of, smaller, larger))
    for size, i, j in itertools.product((1, 5), (0, 2, 5), (0, 1, 3)):
        for k in {0, size - 1}:
            values = {A: i, B: j, C: k, N: size}

            def at(expression, values=values):
                return expression.replace(lambda atom: Index.of(values[atom])).constant

            wanted = compute(tree, lambda leaf, values=values: values.get(leaf, leaf), min, max)
            assert at(index) == wanted
            assert wanted >= 0 or not index.is_nonnegative
            if index.range:
                assert at(index.range[0]) <= wanted <= at(index.range[1])


def test_a_reshape_and_its_inverse_cancel():
    flat = c * 24 + a * 4 + b
    assert (flat // 24, flat // 4 % 6, flat % 4) == (c, a, b)
    assert (a * n + c) // n == a
    assert recombine(flat // 5 * 5 + flat % 5) == flat


def test_offsets_that_can_pass_32_bits_are_computed_in_64():
    code = Indices({A: "a", B: "b", C: "c", N: "n"}).code
    assert code(a * 1000 + b).text == "a * 1000 + b"
    assert code(a * 2**29 + b).text == "int64_t(a) * 536870912 + int64_t(b)"
    assert code(a * 4 + c * 24).text == "c * 24 + a * 4"
    assert Indices.is_wide(C) and not Indices.is_wide(A)
