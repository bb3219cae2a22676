// The doorway from Python. _core.pyi gives the signatures. Python owns all large memory, and every
// size is checked here or one call further in.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "draw.h"
#include "portable_math.h"
#include "program.h"
#include "string_table.h"
#include "truncation.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace rlx;

namespace {

template <class T, size_t Dimensions = 1>
using Array = nb::ndarray<T, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

std::vector<float> copy(const Array<const float>& x) { return {x.data(), x.data() + x.size()}; }

// A page's memory, unwrapped once and not at every step.
struct Page {
    Array<uint8_t> memory;
};

// A Layout's fields, in their order. Each insert is its start and its rows.
using LayoutFields = std::tuple<std::vector<std::tuple<int, Array<const float, 2>>>,
                                Array<const int32_t, 2>, int, bool>;

Layout layout_of(const LayoutFields& fields) {
    const auto& [inserts, places, drift, sees_ahead] = fields;
    require(places.shape(1) == Layout::AXES, "places of the wrong shape");
    Layout layout{{}, {places.data(), places.size()}, drift, sees_ahead};
    for (const auto& [start, rows] : inserts) {
        require(start >= 0, "an insert starts before its sequence");
        layout.inserts.push_back({start, int(rows.shape(0)), int(rows.shape(1)), rows.data()});
    }
    return layout;
}

// A Span's fields, in their order. Its window's pages follow the number of those before them.
using SpanFields =
    std::tuple<std::vector<int32_t>, int, int, std::vector<Page*>, std::optional<Array<uint8_t>>,
               int, int, uint32_t, std::vector<Array<uint8_t>>, int, std::optional<LayoutFields>>;

bool run(Program& program, Pool& pool, const std::vector<SpanFields>& parts, Value result,
         Array<float, 2> out, std::optional<Array<const float, 2>> given,
         std::optional<Array<float, 2>> emitted, int piece, int pieces) {
    std::vector<Span> spans;
    for (const auto& [tokens, start, wanted, pages, state, replayed, tentative, behind, window,
                      second, layout] : parts) {
        require(!state || state->size() >= program.state_bytes() + program.journal_bytes(),
                "a state is too small");
        spans.push_back(
            {tokens, start, wanted, {}, state ? state->data() : nullptr, replayed, tentative});
        for (const Page* page : pages) {
            require(page && page->memory.size() >= program.page_bytes(), "a page is too small");
            spans.back().pages.push_back(page->memory.data());
        }
        spans.back().second = second;
        if (layout) spans.back().layout = layout_of(*layout);
        spans.back().window_pages.resize(behind);
        for (const Array<uint8_t>& page : window) {
            require(page.size() >= program.window_page_bytes(), "a page is too small");
            spans.back().window_pages.push_back(page.data());
        }
    }
    Exchange exchange{{}, {}, piece, pieces};
    if (given) exchange.given = {given->data(), given->size()};
    if (emitted) exchange.emitted = {emitted->data(), emitted->size()};
    const nb::gil_scoped_release released;
    return program.run(pool, spans, result, out.data(), out.size(), exchange);
}

void bind_program(nb::module_& m) {
    m.attr("ROW_PADDING") = WIDE_TILE_ROWS;
    m.attr("SHORT_TILE_ROWS") = SHORT_TILE_ROWS;
    m.attr("PAGE_TOKENS") = PAGE_TOKENS;
    m.attr("MOST_TENTATIVE") = MOST_TENTATIVE;
    m.attr("INDEX_BLOCK") = INDEX_BLOCK;
    m.attr("HADAMARD_RUN") = HADAMARD_RUN;
    m.def("usable_tiers", [] {
        std::vector<std::string> names;
        for (const Tier* tier : usable_tiers())
            if (tier == &tier_named(tier->name)) names.push_back(tier->name);
        return names;
    });

    m.def("exact_tier", [](const std::string& name) { return tier_named(name).exact_name; });

    m.def("set_grid", [](const std::string& type, Array<const uint32_t> entries) {
        uint32_t* grid = format_named(&PORTABLE_TIER, type)->grid;
        require(grid && entries.size() <= MOST_GRID_ENTRIES, "not a grid of this format");
        for (size_t i = 0; i < entries.size(); ++i) grid[i] = entries(i) & 0x77777777;
    });

    m.def("read_through", [](const std::string& name, Pool& pool, Array<const uint8_t> memory) {
        constexpr size_t SHARE = 1 << 20;
        const Tier& tier = tier_named(name);
        pool.run(int(memory.size() / SHARE), 1,
                 [&](int index, int) { tier.read_through(memory.data() + index * SHARE, SHARE); });
    });

    nb::class_<Pool>(m, "Pool")
        .def(nb::init<int>())
        .def_prop_ro("barriers", &Pool::barriers)
        .def_prop_ro("shared_seconds", &Pool::shared_seconds);
    nb::class_<Page>(m, "Page").def(nb::init<Array<uint8_t>>(), "memory"_a.noconvert());
    nb::class_<Value>(m, "Value").def_ro("slot", &Value::slot).def_ro("width", &Value::width);
    using Floats = std::vector<float>;
    using Numbers = std::vector<uint64_t>;
    nb::class_<Projection>(m, "Projection").def(nb::init<Value, std::vector<Matrix>, Floats>());
    nb::class_<Attention>(m, "Attention")
        .def(nb::init<int, bool, int, float, bool, Floats, Floats>());
    nb::class_<Index>(m, "Index").def(nb::init<Value, Value, int>());
    nb::class_<Ngrams>(m, "Ngrams").def(nb::init<Numbers, Numbers, Numbers, uint64_t>());
    nb::class_<Rope>(m, "Rope").def(nb::init<std::vector<double>, double, bool, int, int, double,
                                             int, std::vector<int>, int>());
    nb::enum_<Activation>(m, "Activation")
        .value("sigmoid", Activation::SIGMOID)
        .value("silu", Activation::SILU)
        .value("gelu", Activation::GELU)
        .value("cdf", Activation::CDF)
        .value("exact_gelu", Activation::EXACT_GELU)
        .value("clamped", Activation::CLAMPED)
        .value("tanh_cdf", Activation::TANH_CDF);
    nb::enum_<Lookup>(m, "Lookup")
        .value("token", Lookup::TOKEN)
        .value("position", Lookup::POSITION)
        .value("segment", Lookup::SEGMENT);

    nb::class_<DeltaNet>(m, "DeltaNet")
        .def("__init__", [](DeltaNet* self, int key_heads, int key_dim, float epsilon,
                            Array<const float> convolution, Array<const float> log_decays,
                            Array<const float> step_biases) {
            new (self) DeltaNet{key_heads,         key_dim,          epsilon,
                                copy(convolution), copy(log_decays), copy(step_biases)};
        });

    nb::class_<Matrix>(m, "Matrix")
        .def(
            "__init__",
            [](Matrix* self, const std::string& tier, const std::string& type, int rows,
               int columns, Array<uint8_t> memory) {
                new (self)
                    Matrix(tier_named(tier), type, rows, columns, memory.data(), memory.size());
            },
            "tier"_a, "type"_a, "rows"_a, "columns"_a, "memory"_a.noconvert(),
            nb::keep_alive<1, 6>())
        .def_static(
            "in_file",
            [](const std::string& tier, const std::string& type, int columns,
               Array<const uint8_t, 2> rows) {
                return Matrix(tier_named(tier), type, int(rows.shape(0)), columns,
                              const_cast<uint8_t*>(rows.data()), rows.size(), false);
            },
            "tier"_a, "type"_a, "columns"_a, "rows"_a.noconvert(), nb::keep_alive<0, 4>())
        .def_rw("scale", &Matrix::scale)
        .def_prop_ro("quantized", [](const Matrix& self) { return bool(self.format->quantize); })
        .def(
            "fill",
            [](const Matrix& self, Pool& pool, int first, const Array<const uint8_t, 2>& rows) {
                return self.fill(pool, first, int(rows.shape(0)), rows.data(), rows.size());
            },
            WithoutGil());

    nb::class_<Program>(m, "Program")
        .def("__init__",
             [](Program* self, const std::string& tier) { new (self) Program(tier_named(tier)); })
        .def_prop_ro("page_bytes", &Program::page_bytes)
        .def_prop_ro("window_page_bytes", &Program::window_page_bytes)
        .def_prop_ro("state_bytes", &Program::state_bytes)
        .def_prop_ro("journal_bytes", &Program::journal_bytes)
        .def_prop_ro("seconds", &Program::seconds)
        .def("embed", &Program::embed)
        .def("given", &Program::given)
        .def("emit", &Program::emit)
        .def("splice", &Program::splice)
        .def("clamp", &Program::clamp)
        .def("concat", &Program::concat)
        .def("select", &Program::select)
        .def("pool", &Program::pool)
        .def("heads", &Program::heads)
        .def("gate", &Program::gate)
        .def("add", &Program::add)
        .def("soft_cap", &Program::soft_cap)
        .def("hadamard",
             [](Program& self, int slot, Value x, Array<const float> signs, int block,
                bool signs_last) { return self.hadamard(slot, x, copy(signs), block, signs_last); })
        .def("norm", [](Program& self, int slot, Value x, Array<const float> weight, float epsilon,
                        Floats bias,
                        int run) { return self.norm(slot, x, copy(weight), epsilon, bias, run); })
        .def("quantize", &Program::quantize)
        .def("matmul", &Program::matmul, "slot"_a, "product"_a, "gate"_a.none(),
             "residual"_a.none(), "joins_last"_a, "activation"_a)
        .def("route", &Program::route)
        .def("mix", &Program::mix, "slot"_a, "x"_a, "residual"_a.none())
        .def("rope", &Program::rope)
        .def("attention", &Program::attention, "slot"_a, "queries"_a, "keys"_a, "values"_a,
             "settings"_a, "index"_a.none())
        .def("attend_again", &Program::attend_again)
        .def("fold", &Program::fold)
        .def("spread", &Program::spread, "slot"_a, "x"_a, "gates"_a, "scale"_a, "residual"_a.none())
        .def("likeness", &Program::likeness)
        .def("token_ids", &Program::token_ids)
        .def("history", &Program::history)
        .def("convolve", &Program::convolve)
        .def("ngrams", &Program::ngrams)
        .def("delta_net", &Program::delta_net)
        .def("run", &run, "pool"_a, "spans"_a, "result"_a, "out"_a.noconvert(),
             "given"_a.noconvert() = nb::none(), "emitted"_a.noconvert() = nb::none(),
             "piece"_a = 0, "pieces"_a = 1);
}

void bind_math(nb::module_& m) {
    struct Scope {
        std::optional<StandardFloats> floats{std::in_place};
    };
    nb::class_<Scope>(m, "StandardFloats").def(nb::init<>()).def("restore", [](Scope& self) {
        self.floats.reset();
    });
    m.def("log", &portable_log);
    m.def("top_k", [](Array<const float> values, int32_t k) {
        return top_k(values.data(), int32_t(values.size()), k);
    });
    m.def(
        "exponentiate",
        [](const std::string& tier, Array<float> x, int size, float scale) {
            require(size > 0 && round_up(size, TILE_ROWS) <= x.size(), "no room to pad");
            const StandardFloats floats;
            return tier_named(tier).exponentiate(x.data(), size, scale);
        },
        "tier"_a, "x"_a.noconvert(), "size"_a, "scale"_a);

    nb::class_<Draw>(m, "Draw")
        .def(
            "__init__",
            [](Draw* self, const std::string& tier, Array<const float> logits, float scale,
               int32_t top_k, double top_p, float min_p, double coin) {
                require(logits.size() > 0, "nothing to draw from");
                new (self) Draw{&tier_named(tier),
                                logits.data(),
                                int32_t(logits.size()),
                                scale,
                                top_k,
                                top_p,
                                min_p,
                                coin};
            },
            "tier"_a, "logits"_a.noconvert(), "scale"_a, "top_k"_a, "top_p"_a, "min_p"_a, "coin"_a,
            nb::keep_alive<1, 3>())
        .def("token", [](const Draw& self) {
            const StandardFloats floats;
            return self.token();
        });
    m.def(
        "draw_together",
        [](Pool& pool, const std::vector<Draw>& draws) {
            const StandardFloats floats;
            std::vector<int32_t> tokens(draws.size());
            pool.run(int(draws.size()), 1, [&](int i, int) { tokens[i] = draws[i].token(); });
            return tokens;
        },
        WithoutGil());
}

void bind_strings(nb::module_& m) {
    nb::class_<StringTable>(m, "StringTable")
        .def(
            "__init__",
            [](StringTable* self, Array<const uint8_t> data, size_t count) {
                new (self)
                    StringTable(reinterpret_cast<const char*>(data.data()), data.size(), count);
            },
            "data"_a.noconvert(), "count"_a, nb::keep_alive<1, 2>())
        .def_prop_ro("nbytes", &StringTable::bytes)
        .def("__len__", &StringTable::size)
        .def("__getitem__",
             [](const StringTable& self, int32_t index) {
                 if (index < 0 || index >= self.size()) throw nb::index_error();
                 return nb::bytes(self[index].data(), self[index].size());
             })
        .def("find", &StringTable::find);

    m.def("merge_pairs", [](const std::vector<std::string_view>& words, StringTable& tokens,
                            StringTable& merges, bool whole_words_first) {
        std::vector<int32_t> ids;
        for (std::string_view word : words) {
            const int32_t whole = whole_words_first ? tokens.find(word) : StringTable::ABSENT;
            if (whole == StringTable::ABSENT) {
                merge_pairs(word, tokens, merges, ids);
            } else {
                ids.push_back(whole);
            }
        }
        return ids;
    });
}

}  // namespace

NB_MODULE(_core, m) {
    nb::set_leak_warnings(false);  // a runner that is still open at exit is no fault
    bind_program(m);
    bind_math(m);
    bind_strings(m);
    nb::class_<TruncationGuard>(m, "TruncationGuard")
        .def("__init__",
             [](TruncationGuard* self, Array<const uint8_t> mapping) {
                 new (self) TruncationGuard(mapping.data(), mapping.size());
             })
        .def_prop_ro("has_faulted", &TruncationGuard::has_faulted);
}
