// Matrices and experts, and the products with them.
#include <cstring>

#include "bindings/bindings.h"
#include "formats/codebooks.h"
#include "ops/experts.h"
#include "ops/linear.h"
#include "ops/packed_int4.h"
#include "ops/quantise.h"
#include "ops/strips.h"

namespace kt {
namespace {

Matrix make_matrix(uintptr_t data, const std::string& format, int rows, int columns,
                   bool interleaved) {
  for (const Layout& layout : kLayouts) {
    if (format != layout.name) continue;
    if (rows < 1 || columns < 1 || columns % layout.block_columns) {
      throw std::invalid_argument("a " + format + " matrix needs whole blocks in every row");
    }
    return {at(data), Format(&layout - kLayouts), rows, columns, interleaved};
  }
  throw std::invalid_argument("no kernels for the format " + format);
}

}  // namespace

void bind_weights(nb::module_& m) {
  nb::class_<Matrix>(m, "Matrix").def(nb::new_(&make_matrix));
  nb::class_<Activation>(m, "Activation").def(nb::init<float, float, float, float, float>());
  nb::class_<ExpertLayer>(m, "ExpertLayer");
  nb::class_<Experts, ExpertLayer>(m, "Experts")
      .def(nb::new_([](Experts::Expert shape, Experts::Offsets offsets, int count,
                       std::vector<uintptr_t> biases, Activation activation) {
        std::vector<const float*> arrays;
        for (uintptr_t address : biases) arrays.push_back(at(address));
        return new Experts(shape, offsets, count, std::move(arrays), activation);
      }))
      .def("place", [](Experts& self, int expert, uintptr_t data) { self.place(expert, at(data)); })
      .def("picks", &Experts::picks);
  nb::class_<StripWriter>(m, "StripWriter");
  m.def("from_rows", [](Matrix source, uintptr_t strips) { return from_rows(source, at(strips)); });
  m.def("from_packed_int4",
        [](Matrix shape, int packing, size_t stride, uintptr_t heads, uintptr_t strips) {
          return from_packed_int4(shape, Int4Packing(packing), stride, at(heads), at(strips));
        });
  m.def("write_strips", [](std::vector<StripWriter> writers) {
    return Call{[=](Context& c) { write_strips(c, writers); }};
  });
  m.def("quantise", [](Matrix source, Matrix target, uintptr_t strips) {
    return Call{[=](Context& c) { quantise(c, source, target, at(strips)); }};
  });
  m.def("set_codebooks", [](nb::bytes entries) {
    if (entries.size() != sizeof codebooks)
      throw std::invalid_argument("codebooks of another size");
    std::memcpy(&codebooks, entries.data(), sizeof codebooks);
  });
  m.def("linear",
        [](std::vector<Matrix> matrices, uintptr_t bias, uintptr_t x, int tokens, uintptr_t out) {
          return Call{[=](Context& c) { linear(c, matrices, at(bias), at(x), tokens, at(out)); }};
        });
  m.def("embed", [](Matrix table, uintptr_t ids, int tokens, float scale, uintptr_t out) {
    return Call{[=](Context& c) { embed(c, table, at(ids), tokens, scale, at(out)); }};
  });
  m.def("experts", [](std::shared_ptr<ExpertLayer> layer, uintptr_t x, uintptr_t ids,
                      uintptr_t weights, uintptr_t out, int tokens, int top_k) {
    const RoutedTokens routed{at(x), at(ids), at(weights), at(out), tokens, top_k};
    return Call{[=](Context& c) { layer->run(c, routed); }};
  });
}

}  // namespace kt
