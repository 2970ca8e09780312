// A residual of several streams, and the n-gram rows that are added to it.
#include "ops/streams.h"

#include "bindings/bindings.h"
#include "ops/file_rows.h"

namespace kt {

void bind_streams(nb::module_& m) {
  nb::class_<Streams>(m, "Streams")
      .def(nb::new_([](uintptr_t data, int tokens, int count, int width) {
        return Streams{at(data), tokens, count, width};
      }));
  m.def("spread_streams", [](uintptr_t x, Streams streams) {
    return Call{[=](Context& c) { spread_streams(c, at(x), streams); }};
  });
  m.def("read_streams", [](Matrix pieces, int piece_count, uintptr_t scales, uintptr_t biases,
                           int outputs, float norm_epsilon, float epsilon, int rounds,
                           Streams streams, Norm norm, uintptr_t out, uintptr_t shares) {
    const HyperLayer layer{pieces,  piece_count,  at(scales), at(biases),
                           outputs, norm_epsilon, epsilon,    rounds};
    return Call{[=](Context& c) { read_streams(c, layer, streams, norm, at(out), at(shares)); }};
  });
  m.def("mix_streams", [](Streams streams, uintptr_t branch, uintptr_t shares) {
    return Call{[=](Context& c) { mix_streams(c, streams, at(branch), at(shares)); }};
  });
  m.def("add_and_norm_streams",
        [](Streams streams, uintptr_t branch, Rows gates, Norm norm, uintptr_t out) {
          return Call{[=](Context& c) {
            add_and_norm_streams(c, streams, at(branch), gates, norm, at(out));
          }};
        });
  m.def("add_by_keys",
        [](Streams streams, uintptr_t inputs, std::array<Norm, 3> norms, uintptr_t out) {
          return Call{[=](Context& c) { add_by_keys(c, streams, at(inputs), norms, at(out)); }};
        });
  nb::class_<FileTable>(m, "FileTable")
      .def(
          nb::init<std::vector<Extent>, std::vector<int64_t>, Matrix, std::vector<float>, float>());
  m.def("look_up_rows",
        [](std::shared_ptr<FileTable> table, uintptr_t ids, int count, uintptr_t out) {
          return Call{[=](Context& c) { look_up_rows(c, *table, at(ids), count, at(out)); }};
        });
  m.def("scaled_silu", [](Rows x, float scale, int tokens, int width, uintptr_t out) {
    return Call{[=](Context& c) { scaled_silu(c, x, scale, tokens, width, at(out)); }};
  });
  m.def("mean_of_streams", [](Streams streams, uintptr_t gates, uintptr_t out) {
    return Call{[=](Context& c) { mean_of_streams(c, streams, at(gates), at(out)); }};
  });
}

}  // namespace kt
