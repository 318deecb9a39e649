// The work that Python hands to native code: a program of steps over numbered values.
//
// A program runs on `sequences` x `length` tokens. Most values are matrices with one row per token.
// Python has checked every shape. Only the contents of a cache's table are checked again.
#pragma once

#include <cstdint>
#include <optional>
#include <variant>
#include <vector>

namespace qcompile {

using Index = std::int64_t;

enum class Type { float32, bfloat16, float16, boolean, int8, float8_e4m3fn, float8_e5m2 };
enum class Activation { none, relu, gelu, gelu_tanh, silu, quick_gelu };

// A contiguous matrix of one row per token, or a single row such as a bias.
struct Rows {
  Index place;  // Index into Call::addresses or, for scratch, the floats per token that lie before
                // it.
  bool scratch;
  Type type;
  Index width;
};

// A caller's [sequence, head, token, :] tensor whose last stride is 1.
struct Strided {
  Index place;
  Type type;
  Index strides;  // Index into Call::numbers of the first three strides.
};

// Columns of a matrix, read as [sequence, head, token, :].
struct Columns {
  Rows rows;
  Index offset;
  Index head_stride;
};

// Channel i turns with channel i + size / 2. Channels from `size` on pass through.
struct Rotary {
  Strided cos;
  Strided sin;
  Index size;
};

struct Heads {
  std::variant<Columns, Strided> source;
  Index count;
  Index size;
  std::optional<Rotary> rotary;
};

// One layer of a cache of [page, layer, key or value, head, token, channel]. 8-bit pages come with
// float32 scales of the same shape less the last dimension.
struct Pages {
  Index data;
  Index scales;
  Index table;    // int32 [sequence, :] of page numbers.
  Index lengths;  // int32 [sequence] of token counts, those that this call adds included.
  // Index into Call::numbers of the page count, the page strides of data and scales, and the
  // table's width.
  Index sizes;
  Type type;
  Index layer;
  Index layers;
  Index heads;
  Index page_size;
  Index head_size;
};

struct Norm {
  bool centered;  // LayerNorm if set, else RMSNorm.
  float epsilon;
  float weight_offset;  // Added to the weight: some models store it less one.
  std::optional<Rows> weight;
  std::optional<Rows> bias;
};

enum class Codes { int8, uint4, uint8, fp8 };

// What a weight's bits mean, as in qcompile/formats/format.py. int8 has no groups or spans.
struct Format {
  Codes codes;
  Index group;  // The channels that share a weight's scale.
  Index span;   // The channels that share an input's step. No span straddles two groups.
  Type scale_type;
  bool rotated;
  bool ordered;
  bool conditioned;
};

struct Product {
  Index panels;  // Index into Call::addresses of the packed weight.
  std::optional<Rows> bias;
};

// output = activation(product) * gate + residual
struct Branch {
  Product product;
  Activation activation;
  std::optional<Product> gate;
  std::optional<Rows> residual;
  Rows output;
};

struct LinearStep {
  Rows input;
  std::optional<Norm> norm;
  std::optional<Rows> normed;
  std::vector<Branch> branches;
  Format format;
  // A token whose peak is this many times its root mean square gets 16 bits. Zero means all, and
  // is the only value that grouped formats heed.
  float wide_peak;
};

struct NormStep {
  Rows input;
  Norm norm;
  Index size;  // Each run of this many channels is normalized on its own.
  Rows output;
};

struct RotaryStep {
  Heads input;
  Rows output;
};

struct AppendStep {
  Heads key;
  Heads value;
  Pages pages;
};

struct DenseKeys {
  Heads key;
  Heads value;
};

// Whether the first query lines up with the first key, or the last with the last.
enum class Causal { no, from_start, from_end };

struct Masking {
  std::optional<Strided> bias;
  std::optional<Strided> keep;  // Boolean. Where false, the score becomes `fill`.
  float fill;
  Causal causal;
  bool nan_if_empty;  // What softmax gives for a row of -inf; fused attention gives zero.
};

struct AttentionStep {
  Heads query;
  std::variant<DenseKeys, Pages> keys;
  Index key_length;  // Index into Call::numbers.
  Masking masking;
  float scale;
  float soft_cap;  // Zero for none.
  bool quantized;
  Rows output;
};

using Step = std::variant<LinearStep, NormStep, RotaryStep, AppendStep, AttentionStep>;

struct Program {
  std::vector<Step> steps;
  Index scratch_width;
};

struct Call {
  std::vector<std::uintptr_t> addresses;
  std::vector<Index> numbers;
  Index sequences;
  Index length;
  int threads;
};

// A float weight of [rows, columns]. One of its strides is 1.
struct Matrix {
  std::uintptr_t address;
  Type type;
  Index rows;
  Index columns;
  Index row_stride;
  Index column_stride;
};

// The entry points, compiled once per instruction set.
struct Target {
  void (*run)(const Program&, const Call&);
  void (*pack)(const Matrix&, std::uintptr_t panels, int threads);
  void (*unpack)(std::uintptr_t panels, Index count, bool conditioned,
                 const std::vector<Index>& rows, const Matrix&);
};

}  // namespace qcompile
