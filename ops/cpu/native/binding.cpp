// The Python module of one instruction set. Types are checked here; shapes and indices, by each kernel as it starts.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "adapters.h"
#include "attention.h"
#include "block_copy.h"
#include "device.h"
#include "encoders.h"
#include "experts.h"
#include "first_writes.h"
#include "fusion.h"
#include "ranks.h"
#include "roofline.h"
#include "rounding.h"
#include "sampling.h"
#include "scan.h"

namespace PW_ISA {
namespace {

namespace nb = nanobind;
using namespace nb::literals;
using std::optional;
using std::shared_ptr;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

template <class... Constraints>
using Array = nb::ndarray<nb::c_contig, nb::device::cpu, Constraints...>;

template <class T>
shared_ptr<T> present(shared_ptr<T> operand) {
  require(operand != nullptr, "an operand is None");
  return operand;
}

// bfloat16 arrives as uint16, which is as near as the buffer protocol gets.
Source source_of(const Array<nb::ro, nb::ndim<2>>& array) {
  const bool bf16 = array.dtype() == nb::dtype<uint16_t>();
  require(bf16 || array.dtype() == nb::dtype<float>(), "weights must be float32, or bfloat16 viewed as uint16");
  return {array.data(), int64_t(array.shape(0)), int64_t(array.shape(1)), bf16};
}

ByteRows byte_rows(const Array<const uint8_t, nb::ndim<2>>& array) {
  return {array.data(), int64_t(array.shape(0)), int64_t(array.shape(1))};
}

optional<ByteRows> byte_rows(const optional<Array<const uint8_t, nb::ndim<2>>>& array) {
  return array ? optional(byte_rows(*array)) : std::nullopt;
}

void submit(Device& device, const char* name, std::function<void(Pool&)> run) {
  if (device.recording) return device.recording->operations.push_back({name, std::move(run)});
  const std::vector<Operation> operations{{name, std::move(run)}};
  const nb::gil_scoped_release released;
  device.run(operations);
}

// How a recorded operation keeps a kernel's operand: a copy, or a share of the batch, which changes between steps.
template <class T>
struct Kept {
  using Type = T;
  static void check(const T&) {}
  static const T& open(const T& operand) { return operand; }
};

template <>
struct Kept<Batch> {
  using Type = shared_ptr<Batch>;
  static void check(const Type& batch) { present(batch); }
  static const Batch& open(const Type& batch) { return *batch; }
};

// A method of Device that submits a kernel. Its arguments are the kernel's own, after the pool.
template <class... Operands>
auto submitting(const char* name, void (*kernel)(Pool&, Operands...)) {
  return [=](Device& self, typename Kept<std::decay_t<Operands>>::Type... operands) {
    (Kept<std::decay_t<Operands>>::check(operands), ...);
    submit(self, name, [=](Pool& pool) { kernel(pool, Kept<std::decay_t<Operands>>::open(operands)...); });
  };
}

// In a recording, writing to the KV cache is fused with the product just before it, if that made its input.
void submit_caching(Device& device, const Caching& caching, shared_ptr<Batch> batch) {
  if (device.recording && !caching.queries_only) FirstWrites::note(*device.recording, caching.cache, batch);
  Operation* last = device.last_recorded();
  const Product* product = last ? last->run.target<Product>() : nullptr;
  if (product && product->feeds(caching)) {
    *last = {"linear+cache",
             [=, product = *product](Pool& pool) { project_and_cache(pool, product, caching, *batch); }};
  } else {
    submit(device, "rotate_and_cache", [=](Pool& pool) { rotate_and_cache(pool, caching, *batch); });
  }
}

void bind_operands(nb::module_& m) {
  nb::enum_<Format>(m, "Format")
      .value("float32", Format::kFloat32)
      .value("bfloat16", Format::kBfloat16)
      .value("int8", Format::kInt8);
  nb::enum_<Activation>(m, "Activation")
      .value("silu", Activation::kSilu)
      .value("gelu", Activation::kGelu)
      .value("gelu_tanh", Activation::kGeluTanh)
      .value("relu", Activation::kRelu)
      .value("sigmoid", Activation::kSigmoid);
  nb::class_<Memory>(m, "Memory")
      .def(
          "__init__",
          [](Memory* self, Array<uint8_t, nb::ndim<1>> array) {
            new (self) Memory{shared_ptr<uint8_t>(array.data(), [array](uint8_t*) {}), array.size()};
          },
          "array"_a.noconvert());
  nb::class_<Count>(m, "Count")
      .def_static("fixed", [](int rows) { return Count::fixed(rows ? dimension(rows) : 0); })
      .def("times", &Count::times)
      .def_prop_ro("live", &Count::live)
      .def_prop_ro("capacity", &Count::capacity);
  nb::class_<Rows>(m, "Rows")
      .def(nb::init<Memory, Count, int, bool>())
      .def_static("row_bytes", &Rows::row_bytes)
      .def("piece", &Rows::piece)
      .def_ro("count", &Rows::count)
      .def_ro("width", &Rows::width);
  nb::class_<Matrix>(m, "Matrix")
      .def(nb::init<Memory, Format, int, int, bool, int, Layout>(), "memory"_a, "format"_a, "outputs"_a, "inputs"_a,
           "gated"_a, "copies"_a, "scheme"_a = nb::none())
      .def_static("bytes", &Matrix::bytes, "format"_a, "outputs"_a, "inputs"_a, "gated"_a, "scheme"_a = nb::none())
      .def_ro("outputs", &Matrix::outputs)
      .def_ro("inputs", &Matrix::inputs)
      .def_ro("copies", &Matrix::copies);
  nb::class_<Experts>(m, "Experts")
      .def(
          "__init__",
          [](Experts* self, Matrix inward, Matrix outward, std::vector<Rows> biases, Activation activation,
             optional<float> limit) { new (self) Experts{inward, outward, biases, {activation, limit}}; },
          "inward"_a, "outward"_a, "biases"_a, "activation"_a, "limit"_a.none())
      .def_ro("inward", &Experts::inward)
      .def_ro("outward", &Experts::outward);
  nb::class_<Columns>(m, "Columns").def(nb::init<Rows, int, int>());
  nb::class_<Norm>(m, "Norm").def(nb::init<Rows, float>());
  nb::enum_<CacheFormat>(m, "CacheFormat")
      .value("float32", CacheFormat::kFloat32)
      .value("bfloat16", CacheFormat::kBfloat16)
      .value("int8", CacheFormat::kInt8)
      .value("fp8", CacheFormat::kFp8);
  nb::class_<Cache>(m, "Cache")
      .def(nb::init<Memory, CacheFormat, int, int, int, int, bool, bool>())
      .def_static("bytes",
                  [](CacheFormat format, int blocks, int block_size, int kv_heads, int head_dim, bool latent) {
                    const size_t pages = ceil_div(int64_t{dimension(blocks)} * dimension(block_size), kPage);
                    return pages * Cache::page_bytes(format, kv_heads, head_dim, latent);
                  })
      .def_ro("kv_heads", &Cache::kv_heads)
      .def_ro("head_dim", &Cache::head_dim)
      .def_ro("latent", &Cache::latent);
  nb::enum_<ScanRule>(m, "ScanRule")
      .value("delta", ScanRule::kDelta)
      .value("mamba", ScanRule::kMamba)
      .value("convolution", ScanRule::kConvolution);
  nb::class_<ScanShape>(m, "ScanShape")
      .def(nb::init<int, int, int, int, int, ScanRule>())
      .def_prop_ro("slot_bytes", [](const ScanShape& self) { return 4 * self.slot_size(); });
  nb::class_<ScanWeights>(m, "ScanWeights")
      .def(nb::init<ScanShape, Rows, Rows>())
      .def_prop_ro("outputs", [](const ScanWeights& self) { return self.shape.outputs; });
  nb::class_<State>(m, "State").def(nb::init<Memory, int, ScanShape>());
  nb::class_<RowStore>(m, "RowStore").def(nb::init<Memory, int64_t, int, bool>()).def_ro("width", &RowStore::width);
  nb::class_<Blocks>(m, "Blocks").def(nb::init<const Cache&, int>()).def(nb::init<const RowStore&, int>());
  nb::class_<Batch>(m, "Batch")
      .def(nb::init<int, int, int, int, int>())
      .def_ro("tokens", &Batch::token_count)
      .def_ro("picks", &Batch::pick_count);
  nb::class_<Routes>(m, "Routes").def(nb::init<>());
  nb::class_<Program>(m, "Program");
  nb::class_<Tally>(m, "Tally")
      .def_ro("kernel", &Tally::kernel)
      .def_ro("items", &Tally::items)
      .def_ro("barrier", &Tally::barrier);
}

void bind_control(nb::class_<Device>& device) {
  device
      .def(
          "__init__",
          [](Device* self, int threads, const Places& places) { new (self) Device(dimension(threads), places); },
          "threads"_a, "places"_a = nb::tuple())
      .def_prop_ro("recording", [](Device& self) { return self.recording != nullptr; })
      .def("start_recording", [](Device& self) { self.recording = std::make_unique<Program>(); })
      .def("stop_recording", [](Device& self) { return std::move(self.recording); })
      .def(
          "replay",
          [](Device& self, const Program& program, Batch& batch, Array<const int32_t, nb::ndim<1>> words) {
            self.exclusively([&](Pool&) { batch.upload(words.data(), words.size()); });
            const nb::gil_scoped_release released;
            self.run(program.operations);
          },
          "program"_a, "batch"_a, "words"_a.noconvert())
      .def("time", [](Device& self,
                      bool enabled) { self.exclusively([&](Pool&) { self.timing = enabled, self.seconds.clear(); }); })
      .def("seconds", [](Device& self) { return self.exclusively([&](Pool&) { return self.seconds; }); })
      .def("start_census", [](Device& self) { self.exclusively([](Pool& pool) { pool.census.emplace(); }); })
      .def("stop_census",
           [](Device& self) { return self.exclusively([](Pool& pool) { return std::exchange(pool.census, {}); }); })
      .def("pack",
           [](Device& self, const Matrix& matrix, int copy, const std::vector<Array<nb::ro, nb::ndim<2>>>& arrays) {
             std::vector<Source> sources;
             for (const auto& array : arrays) sources.push_back(source_of(array));
             const nb::gil_scoped_release released;
             self.exclusively([&](Pool& pool) { matrix.pack(pool, copy, sources); });
           })
      .def(
          "sample",
          [](Device& self, const Rows& logits, const Batch& batch,
             Array<int32_t, nb::shape<-1, sizeof(Picked) / 4>> out, Array<float, nb::ndim<2>> candidates) {
            const Sampled sampled{reinterpret_cast<Picked*>(out.data()), out.shape(0), candidates.data(),
                                  candidates.size()};
            const nb::gil_scoped_release released;
            self.run({{"sample", [&](Pool& pool) { sample(pool, logits, batch, sampled); }}});
          },
          "logits"_a, "batch"_a, "out"_a.noconvert(), "candidates"_a.noconvert())
      .def(
          "spin_arithmetic",
          [](Device& self, Format format, int rounds) {
            return self.exclusively([&](Pool& pool) { return spin_arithmetic(pool, format, rounds); });
          },
          WithoutGil())
      .def(
          "spin_reading",
          [](Device& self, const Memory& memory) {
            return self.exclusively([&](Pool& pool) { return spin_reading(pool, memory); });
          },
          WithoutGil());
}

// Each part has the arrays of one `Source`.
template <class Source, class... Arrays>
void pack_codes(Device& self, const Matrix& matrix, int copy, const std::vector<std::tuple<Arrays...>>& parts,
                const Index& order) {
  std::vector<Source> sources;
  for (const auto& part : parts) {
    sources.push_back(std::apply([](const auto&... arrays) { return Source{byte_rows(arrays)...}; }, part));
  }
  const nb::gil_scoped_release released;
  self.exclusively([&](Pool& pool) { matrix.pack_codes(pool, copy, sources, order); });
}

void bind_codes(nb::module_& m, nb::class_<Device>& device) {
  nb::enum_<Encoding>(m, "Encoding")
      .value("int4", Encoding::kInt4)
      .value("int8", Encoding::kInt8)
      .value("fp4", Encoding::kFp4)
      .value("fp8", Encoding::kFp8)
      .value("int5", Encoding::kInt5)
      .value("int6", Encoding::kInt6)
      .value("table", Encoding::kTable);
  nb::enum_<ScaleType>(m, "ScaleType")
      .value("float16", ScaleType::kFloat16)
      .value("bfloat16", ScaleType::kBfloat16)
      .value("float32", ScaleType::kFloat32)
      .value("int8", ScaleType::kInt8)
      .value("float8_e4m3fn", ScaleType::kFp8);
  nb::class_<Scheme>(m, "Scheme").def(nb::init<Encoding, ScaleType, bool, int, int>());
  nb::class_<SuperScheme>(m, "SuperScheme")
      .def(nb::init<Encoding, int, int, bool, ScaleType, optional<ScaleType>, int, optional<Levels>>(), "encoding"_a,
           "group"_a, "inputs"_a, "has_minima"_a, "scale_type"_a, "block_type"_a.none(), "blocks"_a, "levels"_a.none());
  using Bytes = Array<const uint8_t, nb::ndim<2>>;
  device.def("pack_codes", pack_codes<Codes, Bytes, Bytes, optional<Bytes>>)
      .def("pack_superblocks", pack_codes<SuperCodes, Bytes, Bytes, optional<Bytes>, optional<Bytes>, optional<Bytes>>);
}

// Quantizing on the host. The results go into the arrays that are passed after the weights.
void bind_rounding(nb::class_<Device>& device) {
  using Weights = Array<nb::ro, nb::ndim<2>>;
  using Sums = Array<float, nb::ndim<1>>;
  using Bytes = Array<uint8_t, nb::ndim<2>>;
  device
      .def(
          "add_squares",
          [](Device& self, Weights weights, Sums rows, Sums columns) {
            const Source source = source_of(weights);
            require(rows.size() == weights.shape(0) && columns.size() == weights.shape(1), "wrong shape");
            self.exclusively([&](Pool&) { add_squares(source, rows.data(), columns.data()); });
          },
          "weights"_a, "rows"_a.noconvert(), "columns"_a.noconvert())
      .def(
          "round",
          [](Device& self, Weights weights, int bits, int group, Array<const float, nb::shape<2, -1>> by_input,
             Bytes values, Array<uint16_t, nb::ndim<2>> scales, Bytes zeros) {
            const Source source = source_of(weights);
            const size_t outputs = source.outputs, inputs = dimension(source.inputs);
            require((bits == 4 || bits == 8) && 0 < group && group <= kLargestGroup && group % 32 == 0,
                    "no such scheme");
            require(by_input.shape(1) == inputs && inputs * bits % 8 == 0 &&
                        values.size() == outputs * inputs * bits / 8 &&
                        scales.size() == outputs * ceil_div(inputs, group) && zeros.size() == scales.size(),
                    "wrong shape");
            const Rounding round{bits,          group,         by_input.data(), by_input.data() + inputs,
                                 values.data(), scales.data(), zeros.data()};
            const nb::gil_scoped_release released;
            self.exclusively([&](Pool& pool) { round(pool, source); });
          },
          "weights"_a, "bits"_a, "group"_a, "by_input"_a, "values"_a.noconvert(), "scales"_a.noconvert(),
          "zeros"_a.noconvert());
}

// Each operation from here on runs at once, or joins the recording.
void bind_dense(nb::class_<Device>& device) {
  device.def("embed", submitting("embed", embed))
      .def("select", submitting("select", select))
      .def("norm", submitting("norm", norm))
      .def("add", submitting("add", add), "x"_a, "other"_a.none(), "scale"_a, "out"_a)
      .def("gate", submitting("gate", gate))
      .def("cap", submitting("cap", cap))
      .def("columns", submitting("columns", columns))
      .def("by_head", submitting("by_head", by_head))
      .def("gated", submitting("gated", gated))
      .def(
          "linear",
          [](Device& self, Rows x, Matrix matrix, optional<Rows> bias, float scale, bool relu, bool accumulate,
             Rows out) { submit(self, "linear", Product{x, matrix, {bias, scale, relu, accumulate}, out}); },
          "x"_a, "matrix"_a, "bias"_a.none(), "scale"_a, "relu"_a, "accumulate"_a, "out"_a);
}

void bind_caches(nb::class_<Device>& device) {
  device
      .def(
          "rotate_and_cache",
          [](Device& self, Rows qkv, Cache cache, shared_ptr<Batch> batch, optional<Rows> table,
             optional<Norm> query_norm, optional<Norm> key_norm, optional<Rows> axes, bool queries_only,
             optional<Rows> queries) {
            const Caching caching{qkv, cache, {table, query_norm, key_norm, axes}, queries, queries_only};
            submit_caching(self, caching, present(batch));
          },
          "qkv"_a, "cache"_a, "batch"_a, "table"_a.none(), "query_norm"_a.none(), "key_norm"_a.none(), "axes"_a.none(),
          "queries_only"_a, "queries"_a.none())
      .def(
          "attend",
          [](Device& self, Rows queries, Cache cache, shared_ptr<Batch> batch, float scale, bool causal, bool cross,
             bool groups, int window, optional<Rows> bias, optional<float> cap, optional<Rows> sinks, Rows out) {
            const Attention attention{scale, causal, cross, groups, window, bias, cap, sinks};
            submit(self, "attend",
                   [=, batch = present(batch)](Pool& pool) { attend(pool, queries, cache, *batch, attention, out); });
          },
          "queries"_a, "cache"_a, "batch"_a, "scale"_a, "causal"_a, "cross"_a, "groups"_a, "window"_a, "bias"_a.none(),
          "cap"_a.none(), "sinks"_a.none(), "out"_a)
      .def("scan", submitting("scan", scan))
      .def("copy_blocks", submitting("copy_blocks", copy_blocks))
      .def("store", submitting("store", store_rows))
      .def("write",
           [](Device& self, const RowStore& kept, int64_t first, Array<const float, nb::ndim<2>> rows) {
             require(rows.shape(1) == size_t(kept.width), "wrong shape");
             const nb::gil_scoped_release released;
             self.run({{"write", [&](Pool& pool) { write_rows(pool, rows.data(), rows.shape(0), kept, first); }}});
           })
      .def("gather", submitting("gather", gather_rows));
}

void bind_encoders(nb::module_& m, nb::class_<Device>& device) {
  nb::enum_<Pooling>(m, "Pooling")
      .value("first", Pooling::kFirst)
      .value("max", Pooling::kMax)
      .value("mean", Pooling::kMean)
      .value("root_mean", Pooling::kRootMean)
      .value("weighted_mean", Pooling::kWeightedMean);
  device.def("layer_norm", submitting("layer_norm", layer_norm))
      .def("gelu", submitting("gelu", gelu))
      .def("clip", submitting("clip", clip))
      .def("add_positions", submitting("add_positions", add_positions))
      .def("pool", submitting("pool", pool_spans));
}

void bind_experts(nb::class_<Device>& device) {
  device
      .def(
          "route",
          [](Device& self, Rows logits, int top, bool normalize, float floor, float scale, optional<Rows> correction,
             bool sigmoid, int groups, int top_groups, shared_ptr<Routes> routes) {
            const Routing routing{top, normalize, floor, scale, correction, sigmoid, groups, top_groups};
            submit(self, "route", [=, routes = present(routes)](Pool& pool) { route(pool, logits, routing, *routes); });
          },
          "logits"_a, "top"_a, "normalize"_a, "floor"_a, "scale"_a, "correction"_a.none(), "sigmoid"_a, "groups"_a,
          "top_groups"_a, "routes"_a)
      .def("experts",
           [](Device& self, Rows x, shared_ptr<Routes> routes, Experts weights, Rows inner, Rows out) {
             submit(self, "experts",
                    [=, routes = present(routes)](Pool& pool) { experts(pool, x, *routes, weights, inner, out); });
           })
      .def(
          "by_expert",
          [](Device& self, Rows x, shared_ptr<Routes> routes, Matrix matrix, optional<Rows> bias, bool outward,
             Rows out) {
            submit(self, "experts", [=, routes = present(routes)](Pool& pool) {
              by_expert(pool, {x, *routes, outward}, matrix, bias, out);
            });
          },
          "x"_a, "routes"_a, "matrix"_a, "bias"_a.none(), "outward"_a, "out"_a)
      .def("clamped_gate", submitting("gate", clamped_gate))
      .def("zip_add",
           [](Device& self, std::vector<Rows> pieces, Rows rows, shared_ptr<Routes> routes, size_t rank) {
             submit(self, "zip_add", [=, routes = present(routes)](Pool& pool) {
               require(rank < routes->ranks.size(), "no such rank");
               zip_add(pool, pieces, rows, routes->ranks[rank]);
             });
           })
      .def(
          "zip_add",
          [](Device& self, std::vector<Rows> pieces, Rows rows, Array<const int32_t, nb::ndim<1>> array) {
            const Index index(array.data(), array.data() + array.size());
            submit(self, "zip_add", [=](Pool& pool) { zip_add(pool, pieces, rows, index); });
          },
          "pieces"_a, "rows"_a, "index"_a.noconvert());
}

void bind_adapters(nb::module_& m, nb::class_<Device>& device) {
  nb::class_<LowRank>(m, "LowRank")
      .def(nb::init<Matrix, Matrix, std::vector<int>>())
      .def_prop_ro("rank", [](const LowRank& self) { return self.down.outputs; });
  device
      .def("adapt",
           [](Device& self, Rows x, LowRank weights, shared_ptr<Batch> batch, bool picked, float scale, Rows inner,
              Rows out) {
             submit(self, "adapt", [=, batch = present(batch)](Pool& pool) {
               adapt(pool, x, weights, adapters_of_rows(*batch, picked), scale, inner, out);
             });
           })
      .def("adapt_by_expert",
           [](Device& self, Rows x, shared_ptr<Routes> routes, LowRank weights, bool outward, shared_ptr<Batch> batch,
              bool picked, int first, Rows inner, Rows out) {
             submit(self, "adapt", [=, routes = present(routes), batch = present(batch)](Pool& pool) {
               adapt_by_expert(pool, {x, *routes, outward}, weights, adapters_of_rows(*batch, picked), first, inner,
                               out);
             });
           })
      .def("choose",
           [](Device& self, Rows x, int adapter, shared_ptr<Batch> batch, bool picked, Rows out) {
             submit(self, "choose", [=, batch = present(batch)](Pool& pool) {
               choose(pool, x, adapter, adapters_of_rows(*batch, picked), out);
             });
           })
      .def("rectify", submitting("rectify", rectify));
}

void bind_ranks(nb::module_& m, nb::class_<Device>& device) {
  nb::class_<RankGroup>(m, "RankGroup")
      .def(nb::init<>())
      .def("add_rank", &RankGroup::add_rank)
      .def(
          "replay",
          [](RankGroup& self, const std::vector<std::tuple<Device*, const Program*>>& ranks, Batch& batch,
             Array<const int32_t, nb::ndim<1>> words) {
            std::vector<RankGroup::Part> parts;
            for (const auto& [device, program] : ranks) parts.push_back({device, program});
            require(!parts.empty(), "there is no rank");
            for (const RankGroup::Part& part : parts) require(part.device && part.program, "an operand is None");
            parts[0].device->exclusively([&](Pool&) { batch.upload(words.data(), words.size()); });
            const nb::gil_scoped_release released;
            self.replay(parts);
          },
          "ranks"_a, "batch"_a, "words"_a.noconvert());
  device
      .def("barrier",
           [](Device& self, shared_ptr<RankGroup> group) {
             submit(self, "barrier", [group = present(group)](Pool& pool) { pool.settle(), group->barrier(); });
           })
      .def("embed_shared", submitting("embed", embed_shared))
      .def("experts_inward",
           [](Device& self, Rows x, shared_ptr<Routes> routes, Experts weights, Rows inner) {
             submit(self, "experts",
                    [=, routes = present(routes)](Pool& pool) { experts(pool, x, *routes, weights, inner, {}); });
           })
      .def("experts_outward", [](Device& self, Rows inner, shared_ptr<Routes> routes, Experts weights, Rows out) {
        submit(self, "experts",
               [=, routes = present(routes)](Pool& pool) { experts(pool, {}, *routes, weights, inner, out); });
      });
}

}  // namespace
}  // namespace PW_ISA

#define PW_DEFINE_MODULE(name, variable) NB_MODULE(name, variable)

PW_DEFINE_MODULE(PW_MODULE, m) {
  nanobind::set_leak_warnings(false);  // a model that is still loaded when Python exits is no leak
  PW_ISA::bind_operands(m);
  nanobind::class_<PW_ISA::Device> device(m, "Device");
  PW_ISA::bind_control(device);
  PW_ISA::bind_codes(m, device);
  PW_ISA::bind_rounding(device);
  PW_ISA::bind_dense(device);
  PW_ISA::bind_caches(device);
  PW_ISA::bind_encoders(m, device);
  PW_ISA::bind_experts(device);
  PW_ISA::bind_adapters(m, device);
  PW_ISA::bind_ranks(m, device);
}
