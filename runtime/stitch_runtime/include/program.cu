#include "program.cuh"

#include <cstdlib>

#include "detail/session.cuh"

namespace stitch {

void fail(const char* text, const char* more, const char* yet_more) {
  throw Error(std::string(text) + more + yet_more);
}

int64_t Launch::size(const char* name) const {
  for (const auto& [known, value] : definition->sizes)
    if (known == name) return value;
  fail("no run-time size is named ", name);
}

int64_t Program::size(const char* name, int64_t example) {
  Sizes& sizes = definition_.sizes;
  const int64_t value = given_ ? given_[sizes.size()] : example;
  sizes.emplace_back(name, value);
  return value;
}

// The value of a field such as "2*i+1", which ends at a closing brace.
static long field_value(const char* field, int index, const char* name) {
  long sum = 0;
  do {
    long term = *field == '-' ? -1 : 1;
    field += *field == '-' || *field == '+';
    for (bool more = true; more; field += more = *field == '*') {
      char* end = const_cast<char*>(field) + 1;
      if (*field != 'i' && (*field < '0' || *field > '9')) fail(name, " has a malformed {field}");
      term *= *field == 'i' ? index : std::strtol(field, &end, 10);
      field = end;
    }
    sum += term;
  } while (*field == '+' || *field == '-');
  if (*field != '}') fail(name, " has a malformed {field}");
  return sum;
}

// The run-time name. stitch_runtime/source/layers.py does the same for readers of the text.
static std::string full_name(const Definition& definition, int layer, const char* written) {
  if (layer < 0) return written;
  const LayerScope& scope = definition.layers[layer];
  std::string name = written;
  for (size_t open; (open = name.find('{')) != name.npos;) {
    const bool counts = name[open + 1] == '_';
    const long value = field_value(&name[open + 1 + counts], scope.index, written);
    const std::string text = counts && value == 1 ? "" : (counts ? "_" : "") + std::to_string(value);
    name.replace(open, name.find('}', open) + 1 - open, text);
  }
  if (name[0] == '/') return name.substr(1);
  return scope.path.empty() ? name : scope.path + '.' + name;
}

Program Program::layer(int index) const {
  auto& layers = definition_.layers;
  layers.push_back({layer_ < 0 ? "" : layers[layer_].path, index});
  Program inner = *this;
  inner.layer_ = int(layers.size()) - 1;
  return inner;
}

Program Program::layer(const char* path, int index) const {
  Program inner = layer(index);
  std::string& own = definition_.layers.back().path;
  if (*path) own = full_name(definition_, layer_, path);
  own += (own.empty() ? "" : ".") + std::to_string(index);
  return inner;
}

int Program::index() const {
  if (layer_ < 0) fail("p.index() is for a layer's function");
  return definition_.layers[layer_].index;
}

TensorId Program::find_tensor(const char* written, DType type) const {
  const std::string name = full_name(definition_, layer_, written);
  for (int t = int(definition_.tensors.size()) - 1; t >= 0; --t)
    if (definition_.tensors[t].name == name && definition_.tensors[t].view.type == type) return {t};
  throw Error(std::string("no ") + type.name + " tensor named " + name + " is declared yet");
}

void Program::output(TensorId temp) {
  std::vector<TensorInfo>& tensors = definition_.tensors;
  if (temp.index < 0 || tensors[temp.index].role != Role::temp || tensors[temp.index].base != temp.index)
    fail("only a p.temp tensor can be made an output");
  tensors[temp.index].role = Role::output;
  definition_.argument_slots = 0;  // Slots go by the order of declaration.
  for (int t = 0; t < int(tensors.size()); ++t) {
    const TensorInfo& base = tensors[tensors[t].base];
    if (!is_argument(base.role)) continue;
    tensors[t].role = base.role;
    tensors[t].slot = tensors[t].base == t ? definition_.argument_slots++ : base.slot;
  }
}

static View shaped(const std::string& name, DType type, Dims dims) {
  if (dims.size() > max_rank) throw Error(name + " has too many dimensions");
  View view;
  view.type = type;
  for (const int64_t size : dims) {
    if (size < 0) throw Error(name + " has a negative size");
    view.sizes[view.rank++] = size;
  }
  return view;
}

TensorId Program::add(const char* written, Role role, DType type, Dims dims, Order order) {
  const std::string name = full_name(definition_, layer_, written);
  View view = shaped(name, type, dims);
  if (order.size() > 0 && order.size() != dims.size())
    throw Error(name + ": the order must list every dimension");
  int64_t stride = 1;
  for (int i = view.rank - 1; i >= 0; --i) {
    const int d = order.size() > 0 ? order.begin()[i] : i;
    view.strides[d] = stride;
    stride *= maximum(view.sizes[d], 1);
  }
  auto& [sizes, layers, tensors, preparations, steps, argument_slots, weight_slots] = definition_;
  const int index = int(tensors.size());
  const int slot = role == Role::weight ? weight_slots++ : is_argument(role) ? argument_slots++ : -1;
  tensors.push_back({name, role, view, index, slot});
  return {index};
}

TensorId Program::add_view(const char* name, TensorId of, Dims dims, Dims strides, int64_t offset) {
  std::vector<TensorInfo>& tensors = definition_.tensors;
  TensorInfo info = tensors[of.index];
  const int64_t available = info.view.span();
  info.name = full_name(definition_, layer_, name);
  info.view = shaped(info.name, info.view.type, dims);
  if (strides.size() != dims.size()) throw Error(info.name + ": one stride per dimension");
  for (int d = 0; d < info.view.rank; ++d) info.view.strides[d] = strides.begin()[d];
  if (info.view.numel() > 0 && (offset < 0 || offset + info.view.span() > available))
    throw Error(info.name + " reaches outside the tensor that it views");
  info.offset += offset * info.view.type.bytes;
  while (info.offset % info.view.alignment != 0) info.view.alignment /= 2;
  tensors.push_back(info);
  return {int(tensors.size()) - 1};
}

TensorId Program::add_name(const char* name, TensorId of) {
  std::vector<TensorInfo>& tensors = definition_.tensors;
  tensors.push_back(TensorInfo(tensors[of.index]));
  tensors.back().name = full_name(definition_, layer_, name);
  return {int(tensors.size()) - 1};
}

void Program::add_launcher(bool prepares, const char* id, const char* source, std::initializer_list<TensorId> tensors,
                           std::initializer_list<Access> accesses, AnyFunction launcher, Caller call) {
  const auto run = [=](const Launch& at, const View* views) { call(launcher, at, views); };
  (prepares ? definition_.preparations : definition_.steps)
      .push_back({full_name(definition_, layer_, id), source, tensors, accesses, run});
}

void Program::add_listed(const char* id, const char* source, std::initializer_list<TensorId> reads,
                         std::initializer_list<TensorId> results, LibraryCall* library) {
  const std::shared_ptr<LibraryCall> owned(library);
  Step step = {full_name(definition_, layer_, id), source, reads, {}, nullptr, owned, !library};
  step.tensors.insert(step.tensors.end(), results);
  step.accesses.resize(reads.size(), Access::read);
  step.accesses.resize(step.tensors.size(), Access::write);
  definition_.steps.push_back(step);
}

}  // namespace stitch
