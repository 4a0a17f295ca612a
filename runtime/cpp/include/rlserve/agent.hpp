// One agent: a stream of noise and a recurrent state, acting one observation at a time.
#pragma once

#include <algorithm>
#include <array>
#include <cstring>
#include <iterator>
#include <limits>
#include <optional>
#include <random>
#include <type_traits>

#include "call.hpp"
#include "noise.hpp"
#include "policy.hpp"

namespace rlserve {

struct AgentOptions {
    std::optional<std::int64_t> seed; // Left out, one is picked, and seed() shows it.
    AgentId id = std::int64_t{0};
    std::int64_t t = 0;                         // The number of the first decision.
    bool deterministic = false;                 // Temperature 0 and epsilon 0.
    std::optional<double> temperature, epsilon; // Left out, the manifest's defaults.
    std::vector<std::string> extras;            // Names from the manifest's `extras`, for extra().
};

// A result, flat and in C order. It is valid until the next act() that succeeds.
template <class T> struct View {
    const T *first;
    std::size_t count;

    const T *begin() const { return first; }
    const T *end() const { return first + count; }
    std::size_t size() const { return count; }
    const T &operator[](std::size_t index) const { return first[index]; }
};

// Give it every observation and any masks, call act(), and read the actions. None of those calls allocates, unless
// it throws. It belongs to one thread at a time. The constructor prepares every program that act() may run.
class Agent {
  public:
    explicit Agent(const Policy &policy, const AgentOptions &options = {})
        : graph_(policy.graph_), seed_(detail::checked_counter("seed", options.seed ? *options.seed : fresh_seed())),
          t_(detail::checked_counter("t", options.t)), key_(detail::agent_key(seed_, options.id)) {
        if (options.deterministic && (options.temperature.value_or(0) || options.epsilon.value_or(0))) {
            fail("deterministic means temperature 0 and epsilon 0. Set it or them, not both.");
        }
        for (const auto &entry : graph_->observations)
            observations_.push_back(add_input("obs__" + entry.tensor, entry));
        for (const auto &entry : graph_->actions) {
            if (!entry.sizes.empty()) masks_.push_back(add_input("mask__" + entry.tensor, entry));
            actions_.push_back(add_output("action__" + entry.tensor, entry.name));
        }
        for (const auto &entry : graph_->state) {
            state_.push_back(
                {add_input("state__" + entry.tensor, entry), add_output("next_state__" + entry.tensor, "")});
        }
        const auto offered = graph_->manifest.value("extras", std::vector<std::string>{});
        for (const auto &name : options.extras) {
            if (!std::count(offered.begin(), offered.end(), name) || !graph_->outputs.count(name)) {
                fail("The policy has no extra named '", name, "'. Choose from ", nlohmann::json(offered), ".");
            }
            extras_.push_back(add_output(name, name));
        }
        log_prob_ = add_output("log_prob", "");
        for (const auto &action : graph_->manifest.at("actions"))
            has_log_prob_ = has_log_prob_ && action.value("distribution", nlohmann::json()) != "implicit";
        auto sampling = graph_->defaults;
        add_setting(sampling, "temperature", options.deterministic ? 0.0 : options.temperature, 1e30);
        add_setting(sampling, "epsilon", options.deterministic ? 0.0 : options.epsilon, 1);
        const auto [usual, masked] = graph_->programs(sampling, options.extras);
        if (usual->inputs.count("noise") || masked->inputs.count("noise")) noise_ = add_input("noise", {});
        for (const int side : {0, 1}) {
            usual_[side] = {*usual, inputs_, outputs_[side]};
            masked_[side] = {*masked, inputs_, outputs_[side]};
        }
    }

    std::int64_t seed() const { return seed_; }

    // The number of the next decision. An episode's reset does not rewind it.
    std::int64_t t() const { return t_; }

    // Copies a raw observation, flat and in C order, for the next decision.
    template <class T> void observe(std::string_view name, const T *values, std::size_t count) {
        auto &input = take(observations_, "observation", name, count);
        if (input.element == detail::float32) {
            auto *out = static_cast<float *>(input.data);
            for (std::size_t i = 0; i < count; ++i) {
                const auto value = static_cast<double>(values[i]);
                if (!detail::is_finite(value) || std::abs(value) > std::numeric_limits<float>::max()) {
                    if (!input.entry.takes_infinity || detail::is_nan(value))
                        refuse(input, i, value, "a finite float32");
                    out[i] = std::numeric_limits<float>::max() * (std::signbit(value) ? -1.0f : 1.0f);
                } else {
                    out[i] = static_cast<float>(value);
                }
            }
        } else if (std::is_floating_point_v<T>) {
            fail("Observation '", name, "' takes discrete values, or an image's from 0 to 255. Pass integers.");
        } else {
            for (std::size_t i = 0; i < count; ++i) write_whole_number(input, i, static_cast<double>(values[i]));
        }
        input.given = true;
    }

    // Copies a discrete action's mask, true where a choice is allowed, for the next decision only.
    template <class T> void mask(std::string_view action, const T *allowed, std::size_t count) {
        auto &input = take(masks_, "mask", action, count);
        std::size_t at = 0;
        for (const auto size : input.entry.sizes) {
            bool is_open = false;
            for (const auto end = at + size; at < end; ++at) {
                const auto flag = static_cast<double>(allowed[at]);
                if (!detail::is_finite(flag) || (flag != 0 && flag != 1))
                    refuse(input, at, flag, "1 (allowed) or 0 (forbidden)");
                is_open |= flag == 1;
                static_cast<float *>(input.data)[at] = static_cast<float>(flag);
            }
            if (!is_open) fail("The mask of action '", action, "' allows nothing in a branch. Allow at least one.");
        }
        input.given = true, input.refused = false;
    }

    // As above, from an array or a contiguous container.
    template <class Values> void observe(std::string_view name, const Values &values) {
        observe(name, std::data(values), std::size(values));
    }
    template <class Values> void mask(std::string_view action, const Values &allowed) {
        mask(action, std::data(allowed), std::size(allowed));
    }

    // Decides, and advances the state and the noise. A failed call changes neither, nor the last decision. Either
    // way the observations and masks are used up, so that none can linger into another step.
    void act() {
        struct Forgetter {
            Agent &agent;
            ~Forgetter() { agent.forget_inputs(); }
        } const forgetter{*this};
        for (const auto &input : observations_) {
            if (!input.given)
                fail("Observation '", input.entry.name, "' is missing. Call observe() before each act().");
        }
        bool has_optional_mask = false;
        for (const auto &input : masks_) {
            if (!input.given && (input.entry.masked || input.refused)) {
                fail("Action '", input.entry.name, "' needs a valid mask. Call mask() before each act().");
            }
            if (!input.given) std::fill_n(static_cast<float *>(input.data), input.size, 1.0f);
            has_optional_mask |= input.given && !input.entry.masked;
        }
        if (noise_) detail::fill_noise(key_, t_, static_cast<float *>(noise_->data), noise_->size);
        const int next = side_ ^ 1;
        try {
            (has_optional_mask ? masked_ : usual_)[next].run(run_options_);
        } catch (const Ort::Exception &error) {
            fail("The policy's graph failed on these observations: ", error.what());
        }
        for (const auto &output : floats_) {
            const auto *values = static_cast<const float *>(output.data[next]);
            if (!std::all_of(values, values + output.size, detail::is_finite)) {
                fail("The policy computed NaN or infinity. Check the observations' units and the temperature.");
            }
        }
        for (const auto &[input, output] : state_) std::memcpy(input.data, output.data[next], 4 * input.size);
        side_ = next, decided_ = true, ++t_;
    }

    // Starts a new episode: the recurrent state goes back to zeros, and any inputs given so far are dropped.
    void reset() {
        forget_inputs();
        for (const auto &[input, output] : state_) std::memset(input.data, 0, 4 * input.size);
    }

    // In the environment's units. T is std::int32_t for a discrete action, and float for a continuous one.
    template <class T> View<T> action(std::string_view name) const { return view<T>(find(actions_, "action", name)); }
    template <class T> View<T> extra(std::string_view name) const { return view<T>(find(extras_, "extra", name)); }
    // NaN for a diffusion or flow policy, which has none.
    float log_prob() const {
        return has_log_prob_ ? view<float>(log_prob_)[0] : std::numeric_limits<float>::quiet_NaN();
    }

  private:
    struct Input {
        detail::Entry entry;
        ONNXTensorElementDataType element;
        std::size_t size;
        void *data;
        bool given = false, refused = false;
        const std::string &name() const { return entry.name; }
    };

    // A step writes one side while the last decision stays in the other.
    struct Output {
        std::string label;
        ONNXTensorElementDataType element;
        std::size_t size;
        std::array<void *, 2> data;
        const std::string &name() const { return label; }
    };

    std::shared_ptr<detail::Graph> graph_;
    std::int64_t seed_, t_;
    std::uint64_t key_;
    int side_ = 0;
    bool decided_ = false;
    std::vector<Input> observations_, masks_;
    std::optional<Input> noise_;
    std::vector<Output> actions_, extras_, floats_;
    std::vector<std::pair<Input, Output>> state_;
    Output log_prob_;
    bool has_log_prob_ = true;
    detail::Tensors inputs_;
    std::array<detail::Tensors, 2> outputs_;
    std::array<detail::Call, 2> usual_, masked_; // For each side.
    Ort::RunOptions run_options_;

    template <class... Parts> [[noreturn]] static void fail(const Parts &...parts) {
        detail::fail<InputError>(parts...);
    }

    [[noreturn]] static void refuse(const Input &input, std::size_t at, double value, const std::string &expected) {
        fail("'", input.name(), "' is ", value, " at element ", at, ". It must be ", expected, ".");
    }

    static std::int64_t fresh_seed() {
        std::random_device source;
        return std::uniform_int_distribution<std::int64_t>(0, detail::counter_limit - 1)(source);
    }

    void forget_inputs() {
        for (auto *inputs : {&observations_, &masks_}) {
            for (auto &input : *inputs) input.given = input.refused = false;
        }
    }

    // Asking twice, as for an extra that is listed twice, gives the same tensor.
    static void *storage(detail::Tensors &tensors, const std::string &name, const detail::TensorType &type) {
        return tensors.emplace(name, detail::new_tensor(type)).first->second.GetTensorMutableRawData();
    }

    Input add_input(const std::string &tensor, const detail::Entry &entry) {
        const auto &type = graph_->inputs.at(tensor);
        return {entry, type.element, type.size(), storage(inputs_, tensor, type)};
    }

    Output add_output(const std::string &tensor, const std::string &label) {
        const auto &type = graph_->outputs.at(tensor);
        Output output{label, type.element, type.size(), {}};
        for (const int side : {0, 1}) output.data[side] = storage(outputs_[side], tensor, type);
        if (type.element == detail::float32) floats_.push_back(output);
        return output;
    }

    void add_setting(detail::Sampling &sampling, const char *name, std::optional<double> requested, double most) {
        if (requested && !(detail::is_finite(*requested) && *requested >= 0 && *requested <= most)) {
            fail(name, " is ", *requested, ", but must be from 0 to ", most, ".");
        }
        if (sampling.count(name)) {
            if (requested) sampling[name] = *requested;
            *static_cast<float *>(add_input(name, {}).data) = static_cast<float>(sampling[name]);
        } else if (requested.value_or(0)) {
            fail(name, " has no effect on this policy. Leave it out.");
        }
    }

    template <class List> static auto find(List &list, const char *role, std::string_view name) -> decltype(list[0]) {
        for (auto &each : list) {
            if (each.name() == name) return each;
        }
        auto names = nlohmann::json::array();
        for (const auto &each : list) names.push_back(each.name());
        fail("This agent has no ", role, " named '", name, "'. It has ", names, ".");
    }

    // The input, which counts as refused until its new values have passed: a bad mask must not be taken for none.
    static Input &take(std::vector<Input> &inputs, const char *role, std::string_view name, std::size_t count) {
        auto &input = find(inputs, role, name);
        input.given = false, input.refused = true;
        if (count != input.size)
            fail("The ", role, " '", name, "' has ", count, " values, but needs ", input.size, ".");
        return input;
    }

    static void write_whole_number(const Input &input, std::size_t at, double value) {
        const bool is_image = input.element == detail::uint8;
        const std::int64_t low = is_image ? 0 : input.entry.start[at];
        const std::int64_t high = is_image ? 255 : low + input.entry.sizes[at] - 1;
        if (value < low || value > high) {
            refuse(input, at, value, "from " + std::to_string(low) + " to " + std::to_string(high));
        }
        if (is_image) static_cast<std::uint8_t *>(input.data)[at] = static_cast<std::uint8_t>(value);
        else static_cast<std::int32_t *>(input.data)[at] = static_cast<std::int32_t>(value);
    }

    template <class T> View<T> view(const Output &output) const {
        if (!decided_) fail("There is no decision yet. Call act() first.");
        if (output.element != Ort::TypeToTensorType<T>::type) {
            fail("'", output.label, "' holds ", output.element == detail::float32 ? "float" : "std::int32_t", ".");
        }
        return {static_cast<const T *>(output.data[side_]), output.size};
    }
};

} // namespace rlserve
