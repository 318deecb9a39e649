// The Python binding of this folder. Its calls are short, and keep the GIL, which guards the
// tables.
#pragma once

#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include "runtime/from_python.h"
#include "sampling/drafts.h"
#include "sampling/rules.h"

namespace qcompile::sampling {

namespace nb = nanobind;

// A matrix of tokens with a row for each sequence, and the rows that are still being decoded.
struct Texts {
  Scans scans;
  std::uintptr_t address;
  Index width;
  std::vector<Index> rows;

  // Scores are float32 of [decoded row, vocabulary], with `stride` between the rows.
  template <class Body>
  void each_row(Index length, std::uintptr_t scores, Index stride, Index vocabulary,
                Body body) const {
    if (length >= width) throw std::invalid_argument("the texts have no room for another token");
    auto* data = reinterpret_cast<float*>(scores);
    for (const Index row : rows) {
      Token* const tokens = reinterpret_cast<Token*>(address) + row * width;
      body(Scores{scans, data, vocabulary}, Text{tokens, length, row}, tokens[length]);
      data += stride;
    }
  }
};

struct Rules {
  std::vector<Rule> rules;

  void apply(const Scores& scores, const Text& text) const {
    for (const Rule& rule : rules)
      std::visit([&](const auto& kind) { kind.apply(scores, text); }, rule);
  }
};

inline void process(const Texts& texts, const Rules& rules, Index length, std::uintptr_t scores,
                    Index stride, Index vocabulary) {
  texts.each_row(length, scores, stride, vocabulary,
                 [&](const Scores& row, const Text& text, Token&) { rules.apply(row, text); });
}

// Also adds a token to each text: the best one, or with a seed a random one.
inline std::vector<Token> choose(const Texts& texts, const Rules& rules, Index length,
                                 std::uintptr_t scores, Index stride, Index vocabulary,
                                 std::optional<std::uint64_t> seed) {
  std::vector<Token> chosen;
  const auto choose_one = [&](const Scores& row, const Text& text, Token& next) {
    rules.apply(row, text);
    const Survey survey(row);
    chosen.push_back(next = seed ? survey.draw(quantile_at(text, *seed)) : survey.best());
  };
  texts.each_row(length, scores, stride, vocabulary, choose_one);
  return chosen;
}

inline void learn(Drafts& drafts, std::uintptr_t scores, Index rows, Index vocabulary,
                  const std::vector<Token>& taken, std::optional<double> seconds) {
  drafts.learn(reinterpret_cast<float*>(scores), rows, vocabulary, taken, seconds);
}

inline void bind(nb::module_ m) {
  nb::class_<Scans>(m, "Scans");
  nb::class_<Rules>(m, "Rules").def("__init__", [](Rules* self, nb::handle rules) {
    new (self) Rules{from_python::read<std::vector<Rule>>(rules)};
  });
  nb::class_<Texts>(m, "Texts")
      .def(nb::init<Scans, std::uintptr_t, Index, std::vector<Index>>())
      .def("process", process)
      .def("choose", choose, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg().none());
  nb::class_<FollowerTable>(m, "FollowerTable").def(nb::init<std::size_t>());
  nb::class_<PassCosts>(m, "PassCosts").def(nb::init<Index>()).def("of", &PassCosts::of);
  nb::class_<Drafts>(m, "Drafts")
      .def(nb::init<const Scans&, FollowerTable&, PassCosts&, std::vector<Token>,
                    std::vector<Token>, Index>(),
           nb::keep_alive<1, 3>(), nb::keep_alive<1, 4>())
      .def("guess", &Drafts::guess)
      .def("learn", learn, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none());
}

}  // namespace qcompile::sampling
