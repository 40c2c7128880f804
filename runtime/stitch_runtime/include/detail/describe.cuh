// An instance as JSON, for stitch_describe.
#pragma once

#include <cstdio>

#include "instance.cuh"

namespace stitch {

// Writes the commas, so that callers need only open, fill and close.
class Json {
 public:
  Json& open(char bracket) { return item(std::string(1, bracket), true); }
  Json& close(char bracket) {
    fresh_ = true;
    return item(std::string(1, bracket));
  }
  Json& key(const char* name) { return item('"' + std::string(name) + "\":", true); }
  Json& number(int64_t value) { return item(std::to_string(value)); }

  Json& numbers(const int64_t* values, int count) {
    open('[');
    for (int i = 0; i < count; ++i) number(values[i]);
    return close(']');
  }

  Json& string(const std::string& value) {
    std::string quoted = "\"";
    for (const unsigned char c : value) {
      char escaped[8];
      std::snprintf(escaped, sizeof escaped, c < 32 || c == '"' || c == '\\' ? "\\u%04x" : "%c", c);
      quoted += escaped;
    }
    return item(quoted + '"');
  }

  std::string text;

 private:
  Json& item(const std::string& part, bool opens = false) {
    if (!fresh_) text += ',';
    text += part;
    fresh_ = opens;
    return *this;
  }

  bool fresh_ = true;
};

inline void describe_steps(Json& json, const std::vector<Step>& steps) {
  json.open('[');
  for (const Step& step : steps) {
    json.open('{').key("id").string(step.id).key("source").string(step.source);
    json.key("kind").string(step.external ? "external" : step.library ? "library" : "kernel");
    for (const bool written : {false, true}) {
      json.key(written ? "writes" : "reads").open('[');
      for (size_t i = 0; i < step.tensors.size(); ++i)
        if (step.tensors[i].index >= 0 && step.accesses[i] != (written ? Access::read : Access::write))
          json.number(step.tensors[i].index);
      json.close(']');
    }
    json.close('}');
  }
  json.close(']');
}

inline std::string describe(const Instance& instance) {
  const char* const roles[] = {"input", "output", "state", "weight", "prepared", "temp"};
  const Definition& program = instance.program;
  Json json;
  json.open('{').key("sizes").open('[');
  for (const auto& [name, value] : program.sizes)
    json.open('{').key("name").string(name).key("value").number(value).close('}');
  json.close(']').key("tensors").open('[');
  for (const TensorInfo& tensor : program.tensors) {
    const View& view = tensor.view;
    json.open('{').key("name").string(tensor.name).key("role").string(roles[int(tensor.role)]);
    json.key("dtype").string(view.type.name).key("shape").numbers(view.sizes, view.rank);
    json.key("strides").numbers(view.strides, view.rank).key("base").number(tensor.base);
    json.key("slot").number(tensor.slot).key("offset").number(tensor.offset).close('}');
  }
  describe_steps(json.close(']').key("preparations"), program.preparations);
  describe_steps(json.key("steps"), program.steps);

  json.key("segments").open('[');
  const int64_t count = program.steps.size();
  for (int64_t first = 0, end = 0; end <= count; ++end) {
    if (end < count && !program.steps[end].external) continue;
    if (end > first) json.open('[').number(first).number(end).close(']');
    first = end + 1;
  }
  json.close(']').key("workspace_bytes").number(instance.memory.workspace_bytes);
  return json.key("prepared_bytes").number(instance.memory.prepared_bytes).close('}').text;
}

}  // namespace stitch
