// Runs one step on one instruction set, for emulators that have no Python.
//
//   step ISA linear TOKENS INPUTS OUTPUTS CODES GROUP SPAN SCALE_TYPE ROTATED WIDE_PEAK
//                   CONDITIONED  X PACKED
//   step ISA attention HEADS QUERIES KEYS SIZE QUANTIZED  Q K V
//   step ISA paged HEADS QUERIES KEYS SIZE PAGE_TYPE  Q K V
//
// Enumerations are numbers, tensors are files of raw bytes, and the float32 result is the output.
#include <cstring>
#include <fstream>
#include <iostream>
#include <iterator>

#include "runtime/targets.h"

using namespace qcompile;

auto usable_targets() {
#ifdef QCOMPILE_EMULATE_AMX
  return decltype(targets())(has_working_matrices(), {"amx", amx});
#else
  return targets();
#endif
}

int main(int count, char** words) {
  const auto number = [&](int i) -> Index { return std::stoll(words[3 + i]); };
  const bool linear = std::string(words[2]) == "linear";
  using Bytes = std::vector<char>;
  std::vector<Bytes> tensors(1);
  for (int i = count - (linear ? 2 : 3); i < count; ++i) {
    std::ifstream file(words[i], std::ios::binary);
    tensors.emplace_back(std::istreambuf_iterator<char>(file), std::istreambuf_iterator<char>());
  }

  // Each view has a layout of its own, and all sizes are constants.
  Schedule schedule{{{}}, {}, {{}}, 0, 0, {}, {}, {}, {1, 0}, {1 << 30, 0}};
  const auto view = [&](int value, Type type, std::vector<Index> shape,
                        std::vector<Index> strides = {}) {
    Layout layout{type, {}, {}, {}, {}};
    Index dense = 1;
    for (int dim = shape.size() - 1; dim >= 0; dense *= shape[dim--]) {
      layout.shape.insert(layout.shape.begin(), {shape[dim], 0});
      layout.strides.insert(layout.strides.begin(), {strides.empty() ? dense : strides[dim], 0});
    }
    schedule.layouts.push_back(layout);
    return View{value, std::int32_t(schedule.layouts.size() - 1)};
  };
  std::vector<Step>& steps = schedule.phases[0].steps;
  if (linear) {
    const Index tokens = number(0), inputs = number(1), outputs = number(2);
    const Format format{Codes(number(3)), number(4), number(5),      Type(number(6)),
                        number(7) != 0,   false,     number(9) != 0, number(10) != 0};
    const Branch branch{{view(2, Type::int8, {1}), {}},
                        Activation::none,
                        {},
                        {},
                        view(0, Type::float32, {tokens, outputs}),
                        outputs};
    steps.push_back(Linear{view(1, Type::float32, {tokens, inputs}),
                           inputs,
                           {},
                           {},
                           {branch},
                           format,
                           float(number(8))});
    tensors[0].resize(4 * tokens * outputs);
  } else {
    const Index heads = number(0), queries = number(1), keys = number(2), size = number(3);
    const auto read = [&](int value, Index tokens) {
      return Heads{view(value, Type::float32, {1, heads, tokens, size}, {0, size, heads * size, 1}),
                   {},
                   {},
                   false};
    };
    const DenseKeys dense{read(2, keys), read(3, keys)};
    const Masking causal{{}, {}, {}, 0, Causal::from_end, false};
    Attention step{read(1, queries),       dense, {keys, 0}, causal, 0.25f, 0, {}, false,
                   read(0, queries).tensor};
    if (std::string(words[2]) == "paged") {
      // One page holds all the keys.
      const Index page_size = (keys + 15) / 16 * 16, rows = 2 * heads * page_size;
      const auto length = std::int32_t(keys);
      const auto type = Type(number(4));
      tensors.insert(tensors.end(), {Bytes(4 * rows * size), Bytes(4 * rows), Bytes(4), Bytes(4)});
      std::memcpy(tensors.back().data(), &length, sizeof length);
      Pages pages{view(4, type, {1, 1, 2, heads, page_size, size}),
                  {},
                  view(6, Type::int32, {1, 1}),
                  view(7, Type::int32, {1}),
                  0};
      if (type >= Type::int8) pages.scales = view(5, Type::float32, {1, rows});
      steps.push_back(Append{dense.key, dense.value, pages});
      step.keys = pages;
      step.quantized = type == Type::int8;
    } else {
      step.quantized = number(4) != 0;
    }
    steps.push_back(step);
    tensors[0].resize(4 * queries * heads * size);
  }
  Call call{{}, {}, 2};
  for (auto& tensor : tensors) call.addresses.push_back(std::uintptr_t(tensor.data()));
  schedule.given = tensors.size();

  for (const auto& [name, target] : usable_targets()) {
    if (name != words[1]) continue;
    target.run(schedule, call);
    std::cout.write(tensors[0].data(), tensors[0].size());
    return 0;
  }
  std::cerr << "this CPU lacks " << words[1] << '\n';
  return 1;
}
