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

int main(int count, char** words) {
  const auto number = [&](int i) -> Index { return std::stoll(words[3 + i]); };
  const bool linear = std::string(words[2]) == "linear";
  using Bytes = std::vector<char>;
  std::vector<Bytes> tensors(1);
  for (int i = count - (linear ? 2 : 3); i < count; ++i) {
    std::ifstream file(words[i], std::ios::binary);
    tensors.emplace_back(std::istreambuf_iterator<char>(file), std::istreambuf_iterator<char>());
  }

  Program before{{}, 0}, program{{}, 0};
  Call call{{}, {}, 1, 0, 2};
  Rows output{0, false, Type::float32, 0};
  if (linear) {
    call.length = number(0);
    output.width = number(2);
    const Format format{Codes(number(3)), number(4), number(5),     Type(number(6)),
                        number(7) != 0,   false,     number(9) != 0};
    const Branch branch{{2, {}}, Activation::none, {}, {}, output};
    const Rows input{1, false, Type::float32, number(1)};
    program.steps.push_back(LinearStep{input, {}, {}, {branch}, format, float(number(8))});
  } else {
    const Index heads = number(0), keys = number(2), size = number(3);
    call.length = number(1);
    output.width = heads * size;
    call.numbers = {0, size, output.width, keys};
    const auto read = [&](Index place) {
      return Heads{Strided{place, Type::float32, 0}, heads, size, {}};
    };
    const Masking causal{{}, {}, 0, Causal::from_end, false};
    AttentionStep step{read(1), DenseKeys{read(2), read(3)}, 3, causal, 0.25f, 0, false, output};
    if (std::string(words[2]) == "paged") {
      // One page holds all the keys. The first run appends them.
      const Index page_size = (keys + 15) / 16 * 16, rows = 2 * heads * page_size;
      const auto length = std::int32_t(keys);
      tensors.insert(tensors.end(), {Bytes(4 * rows * size), Bytes(4 * rows), Bytes(4), Bytes(4)});
      std::memcpy(tensors.back().data(), &length, sizeof length);
      call.numbers.insert(call.numbers.end(), {1, 0, 0, 1});
      const Pages pages{4, 5, 6, 7, 4, Type(number(4)), 0, 1, heads, page_size, size};
      before.steps.push_back(AppendStep{read(2), read(3), pages});
      step.keys = pages;
    } else {
      step.quantized = number(4) != 0;
    }
    program.steps.push_back(step);
  }
  tensors[0].resize(4 * call.length * output.width);
  for (auto& tensor : tensors) call.addresses.push_back(std::uintptr_t(tensor.data()));

  for (const auto& [name, target] : targets()) {
    if (name != words[1]) continue;
    if (!before.steps.empty()) target.run(before, {call.addresses, call.numbers, 1, number(2), 2});
    target.run(program, call);
    std::cout.write(tensors[0].data(), tensors[0].size());
    return 0;
  }
  std::cerr << "this CPU lacks " << words[1] << '\n';
  return 1;
}
