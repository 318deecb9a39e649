// The native form of each kind of step. qcompile/program/steps/ defines them, and has checked every
// shape. Only what a tensor's contents decide, such as an index, is checked here.
#pragma once

#include <cstdint>
#include <optional>
#include <variant>
#include <vector>

#include "runtime/fields.h"

namespace qcompile {

using Index = std::int64_t;

QCOMPILE_ENUM(Type, float32, bfloat16, float16, boolean, int8, float8_e4m3fn, float8_e5m2, int32,
              int64)
QCOMPILE_ENUM(Activation, none, relu, gelu, gelu_tanh, silu, quick_gelu, relu6, hardsigmoid,
              hardswish)

// An integer that a call decides: `constant` plus one of the program's polynomials. The first of
// those is zero.
struct Size {
  Index constant;
  Index polynomial;
  QCOMPILE_FIELDS(Size, constant, polynomial)
};

// Layers share their layouts, which keeps a deep program small enough to stay in the cache.
struct View {
  std::int32_t value;
  std::int32_t layout;
  QCOMPILE_FIELDS(View, value, layout)
};

struct Normalization {
  bool centered;
  float epsilon;
  float weight_offset;
  std::optional<View> weight;
  std::optional<View> bias;
  QCOMPILE_FIELDS(Normalization, centered, epsilon, weight_offset, weight, bias)
};

struct Norm {
  View input;
  Normalization norm;
  std::optional<View> residual;
  View output;
  std::optional<View> wanted = {};
  QCOMPILE_FIELDS(Norm, input, norm, residual, output, wanted)
};

// Those after fp8 have two levels of scales.
QCOMPILE_ENUM(Codes, int8, uint4, uint8, fp8, uint5, uint6, uint4_min, uint5_min, fp4, nf4)

// What a weight's bits mean, as in qcompile/formats/format.py. int8 has no groups or spans.
struct Format {
  Codes codes;
  Index group;  // The channels that share a weight's scale.
  Index span;   // The channels that share an input's step. No span straddles two groups.
  Type scale_type;
  bool rotated;
  bool ordered;
  bool conditioned;
  bool nested = false;  // As qcompile/formats/uint4.py describes.
  QCOMPILE_FIELDS(Format, codes, group, span, scale_type, rotated, ordered, conditioned, nested)
};

struct Product {
  View weight;
  std::optional<View> bias;
  QCOMPILE_FIELDS(Product, weight, bias)
};

struct BatchNorm {
  float epsilon;
  std::optional<View> mean;
  std::optional<View> variance;
  std::optional<View> weight;
  std::optional<View> bias;
  QCOMPILE_FIELDS(BatchNorm, epsilon, mean, variance, weight, bias)
};

struct Branch {
  Product product;
  Activation activation;
  std::optional<Product> gate;
  std::optional<View> residual;
  View output;
  Index outputs;
  std::optional<BatchNorm> batch_norm = {};
  bool rectified = false;
  QCOMPILE_FIELDS(Branch, product, activation, gate, residual, output, outputs, batch_norm,
                  rectified)
};

// Along one dimension of an image.
struct Taps {
  Index count;
  Index stride;
  Index dilation;
  Index before;  // The padding.
  QCOMPILE_FIELDS(Taps, count, stride, dilation, before)
};

struct Patches {
  Taps rows;
  Taps columns;
  Size height;  // Of the result, as is the width.
  Size width;
  QCOMPILE_FIELDS(Patches, rows, columns, height, width)
};

struct Linear {
  View input;
  Index inputs;
  std::optional<Normalization> norm;
  std::optional<View> normed;
  std::vector<Branch> branches;
  Format format;
  // A token whose peak is this many times its root mean square gets 16 bits. Zero means all, and
  // is the only value that grouped formats heed.
  float wide_peak;
  std::optional<View> wanted = {};
  // With these the step is a convolution: the input has images, and each patch is a token.
  std::optional<Patches> patches = {};
  QCOMPILE_FIELDS(Linear, input, inputs, norm, normed, branches, format, wide_peak, wanted, patches)
};

struct Experts {
  View input;
  View weights;
  View ends;
  View output;
  Format format;
  float wide_peak;
  QCOMPILE_FIELDS(Experts, input, weights, ends, output, format, wide_peak)
};

struct Lookup {
  View table;
  Format format;
  Index rows;
  View indices;
  View output;
  QCOMPILE_FIELDS(Lookup, table, format, rows, indices, output)
};

struct FloatLinear {
  View input;
  Product product;
  View output;
  QCOMPILE_FIELDS(FloatLinear, input, product, output)
};

struct FloatConvolution {
  View input;
  Patches patches;
  Index groups;
  Branch branch;
  QCOMPILE_FIELDS(FloatConvolution, input, patches, groups, branch)
};

QCOMPILE_ENUM(Pooled, max, mean, mean_with_padding)

struct Pooling {
  Pooled pool;
  View input;
  Patches patches;
  View output;
  QCOMPILE_FIELDS(Pooling, pool, input, patches, output)
};

struct ChannelNorm {
  View input;
  BatchNorm norm;
  Index groups;
  Activation activation;
  View output;
  QCOMPILE_FIELDS(ChannelNorm, input, norm, groups, activation, output)
};

struct Heads {
  View tensor;
  std::optional<View> cos;
  std::optional<View> sin;
  bool interleaved;
  QCOMPILE_FIELDS(Heads, tensor, cos, sin, interleaved)
};

struct DenseKeys {
  Heads key;
  Heads value;
  QCOMPILE_FIELDS(DenseKeys, key, value)
};

struct Pages {
  View pages;  // [page, layer, key or value, head, token, channel]
  std::optional<View> scales;
  View table;
  View lengths;
  Index layer;
  QCOMPILE_FIELDS(Pages, pages, scales, table, lengths, layer)
};

struct Window {
  std::optional<Size> first;
  std::optional<Size> last;
  QCOMPILE_FIELDS(Window, first, last)
};

// Whether the first query lines up with the first key, or the last with the last.
QCOMPILE_ENUM(Causal, no, from_start, from_end)

struct Masking {
  std::optional<View> bias;
  std::optional<View> keep;
  std::optional<Window> window;
  float fill;
  Causal causal;
  bool nan_if_empty;  // What softmax gives for a row of -inf; fused attention gives zero.
  QCOMPILE_FIELDS(Masking, bias, keep, window, fill, causal, nan_if_empty)
};

struct Attention {
  Heads query;
  std::variant<DenseKeys, Pages> keys;
  Size key_length;
  Masking masking;
  float scale;
  float soft_cap;  // Zero for none.
  std::optional<View> sinks;
  bool quantized;
  View output;
  std::optional<View> wanted = {};
  QCOMPILE_FIELDS(Attention, query, keys, key_length, masking, scale, soft_cap, sinks, quantized,
                  output, wanted)
};

struct Rotary {
  Heads input;
  View output;
  QCOMPILE_FIELDS(Rotary, input, output)
};

struct Append {
  Heads key;
  Heads value;
  Pages pages;
  QCOMPILE_FIELDS(Append, key, value, pages)
};

struct Real {
  float value;
  QCOMPILE_FIELDS(Real, value)
};

struct Integer {
  Size value;
  QCOMPILE_FIELDS(Integer, value)
};

// The activations come last, in the order of `Activation`.
QCOMPILE_ENUM(Operation, copy, abs, add, sub, mul, div, floor_divide, eq, ne, lt, le, maximum,
              minimum, where, sqrt, rsqrt, exp, tanh, sigmoid, cos, sin, relu, gelu, gelu_tanh,
              silu, quick_gelu, relu6, hardsigmoid, hardswish)

struct Elementwise {
  Operation operation;
  bool in_float;
  std::vector<std::variant<View, Real, Integer>> operands;
  View output;
  QCOMPILE_FIELDS(Elementwise, operation, in_float, operands, output)
};

struct Positions {
  Size start;
  View output;
  QCOMPILE_FIELDS(Positions, start, output)
};

struct Gather {
  View table;
  std::vector<View> indices;
  bool wraps;
  View output;
  QCOMPILE_FIELDS(Gather, table, indices, wraps, output)
};

struct Scatter {
  View input;
  View index;
  View output;
  QCOMPILE_FIELDS(Scatter, input, index, output)
};

struct Clear {
  View wanted;
  std::vector<View> outputs;
  QCOMPILE_FIELDS(Clear, wanted, outputs)
};

QCOMPILE_ENUM(Reduction, sum, mean, amax, norm)

struct Reduce {
  Reduction reduction;
  View input;
  View output;
  QCOMPILE_FIELDS(Reduce, reduction, input, output)
};

QCOMPILE_ENUM(Scanning, cumsum, softmax)

struct Scan {
  Scanning scan;
  View input;
  View output;
  QCOMPILE_FIELDS(Scan, scan, input, output)
};

struct Sort {
  View input;
  bool descending;
  View output;
  View positions;
  QCOMPILE_FIELDS(Sort, input, descending, output, positions)
};

struct Histogram {
  View input;
  float low;
  float high;
  View output;
  QCOMPILE_FIELDS(Histogram, input, low, high, output)
};

using Step = std::variant<Linear, Experts, FloatLinear, Attention, Rotary, Append, Norm,
                          Elementwise, Positions, Gather, Scatter, Clear, Reduce, Scan, Sort,
                          Histogram, FloatConvolution, Pooling, ChannelNorm, Lookup>;

}  // namespace qcompile
