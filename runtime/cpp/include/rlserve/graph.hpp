// A policy's graph, once it is seen to agree with its manifest, and the programs that are pruned from it.
#pragma once

#include <algorithm>
#include <map>
#include <mutex>
#include <numeric>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

#include "manifest.hpp"
#include "prune.hpp"
#include "reference.hpp"

namespace rlserve::detail {

// Does `work`, and reports a library's failure in it as a fault of the file.
template <class Work> decltype(auto) blaming_the_file(const std::string &name, Work work) {
    try {
        return work();
    } catch (const Error &) {
        throw;
    } catch (const nlohmann::json::exception &error) {
        fail<InvalidModelError>(name, " has a damaged manifest: ", error.what(), ". Export it again.");
    } catch (const std::exception &error) {
        fail<InvalidModelError>(name, " has a graph that cannot run: ", error.what(), ". Export it again.");
    }
}

// The value of `temperature` and of `epsilon`, for each that the graph takes.
using Sampling = std::map<std::string, double>;

// What one kind of agent runs. They are the same program if no mask is optional.
struct Programs {
    const Program *usual;  // With only the masks that the policy requires.
    const Program *masked; // With every mask.
};

// Safe to share between threads.
class Graph {
  public:
    const nlohmann::json manifest;
    const std::vector<Entry> observations, actions, state;
    TensorTypes inputs, outputs; // Of the whole graph.
    Sampling defaults;

    Graph(std::string_view bytes, const std::string &name, int threads, bool verify)
        : manifest(read_manifest(bytes, name, verify)), observations(manifest.at("observations")),
          actions(manifest.at("actions")), state(manifest.value("state", std::vector<Entry>{})), bytes_(bytes),
          name_(name), threads_(threads), verify_(verify), shortcuts_(read_shortcuts(bytes, name)) {
        env_.DisableTelemetryEvents();
        check_whole_graph();
        for (const char *setting : {"temperature", "epsilon"}) {
            if (inputs.count(setting)) defaults[setting] = manifest.at("defaults").at(setting).get<double>();
        }
        programs(defaults, {}); // So that an agent with the default options is cheap to make, and cannot fail.
    }

    // The first request for a kind of agent opens and verifies its programs. They last as long as the graph.
    Programs programs(const Sampling &sampling, const std::vector<std::string> &extras) {
        Names wanted(extras.begin(), extras.end());
        wanted.insert("log_prob");
        for (const auto &entry : actions) wanted.insert("action__" + entry.tensor);
        for (const auto &entry : state) wanted.insert("next_state__" + entry.tensor);
        Fixed masked;
        for (const auto &[setting, value] : sampling) {
            // Other values have no shortcuts, so agents that differ only in those share a program.
            if (value == 0 || (value == 1 && setting == "temperature")) masked[setting] = value;
        }
        Fixed usual = masked;
        for (const auto &entry : actions) {
            if (!entry.sizes.empty() && !entry.masked) usual["mask__" + entry.tensor] = 1;
        }
        return blaming_the_file(name_, [&] { return Programs{&program(usual, wanted), &program(masked, wanted)}; });
    }

  private:
    const std::string bytes_, name_;
    const int threads_;
    const bool verify_;
    const std::vector<Shortcut> shortcuts_;
    Ort::Env env_{ORT_LOGGING_LEVEL_FATAL, "rlserve"}; // Failures reach the caller as exceptions.
    std::mutex mutex_;                                 // Guards `programs_`. Acting never takes it.
    std::map<std::pair<Fixed, Names>, Program> programs_;

    const Program &program(const Fixed &fixed, const Names &wanted) {
        const std::pair key(fixed, wanted);
        const std::lock_guard lock(mutex_);
        if (const auto known = programs_.find(key); known != programs_.end()) return known->second;
        Program pruned(env_, Pruner::prune(bytes_, stand_ins(shortcuts_, fixed), wanted), threads_);
        if (verify_) {
            for (const auto &step : manifest.at("reference").at("steps")) {
                if (fits(step, fixed)) check_step(pruned, step, run_step(pruned, step), name_);
            }
        }
        return programs_.emplace(key, std::move(pruned)).first->second;
    }

    // No agent runs the whole graph, so its session is closed afterwards.
    void check_whole_graph() {
        Program whole(env_, bytes_, threads_);
        inputs = whole.inputs, outputs = whole.outputs;
        check_tensors();
        if (verify_) replay(whole);
    }

    [[noreturn]] void disagree(const std::string &tensor) const {
        fail<InvalidModelError>(name_, " disagrees with its manifest about '", tensor, "'. Export it again.");
    }

    // An agent sizes its loops from the manifest and its buffers from the graph, so this runs even without `verify`.
    void check_tensors() const {
        for (const auto *entries : {&observations, &actions, &state}) {
            for (const auto &entry : *entries) {
                const auto clashes = [&](const Entry &each) {
                    return each.name == entry.name || each.tensor == entry.tensor;
                };
                if (std::count_if(entries->begin(), entries->end(), clashes) > 1) disagree(entry.tensor);
            }
        }
        TensorTypes in, out{{"log_prob", {float32, {1}}}};
        const auto type_of = [&](const char *role, std::size_t index, const Entry &entry) {
            const auto &json = manifest.at(role).at(index);
            const bool is_image = role == std::string_view("observations") && json.value("dtype", "") == "uint8";
            TensorType type{!entry.sizes.empty() ? int32 : is_image ? uint8 : float32, json.at("shape")};
            type.shape.insert(type.shape.begin(), 1);
            const auto branches = entry.sizes.empty() ? 0 : type.size();
            const auto is_empty = [](std::int64_t size) { return size < 1; };
            if (entry.sizes.size() != branches || entry.start.size() != branches ||
                std::any_of(entry.sizes.begin(), entry.sizes.end(), is_empty)) {
                disagree(entry.tensor);
            }
            return type;
        };
        for (std::size_t i = 0; i < observations.size(); ++i) {
            in["obs__" + observations[i].tensor] = type_of("observations", i, observations[i]);
        }
        for (std::size_t i = 0; i < state.size(); ++i) {
            in["state__" + state[i].tensor] = out["next_state__" + state[i].tensor] = type_of("state", i, state[i]);
        }
        for (std::size_t i = 0; i < actions.size(); ++i) {
            out["action__" + actions[i].tensor] = type_of("actions", i, actions[i]);
            const auto choices = std::accumulate(actions[i].sizes.begin(), actions[i].sizes.end(), std::int64_t{0});
            if (choices) in["mask__" + actions[i].tensor] = {float32, {1, choices}};
        }
        if (const std::int64_t columns = manifest.at("noise")) in["noise"] = {float32, {1, columns}};
        for (const char *setting : {"temperature", "epsilon"}) {
            if (manifest.contains(nlohmann::json::json_pointer("/defaults") / setting)) in[setting] = {float32, {1}};
        }
        const auto require = [&](const TensorTypes &these, const TensorTypes &among) {
            for (const auto &[tensor, type] : these) {
                if (!among.count(tensor) || !(among.at(tensor) == type)) disagree(tensor);
            }
        };
        require(in, inputs), require(inputs, in), require(out, outputs);
    }

    // Runs the reference trajectory, and checks the version outputs on the way.
    void replay(Program &whole) const {
        std::map<std::string, double> versions{{"model_format_version", model_format_version}};
        std::istringstream trainer(manifest.at("trainer_version").get<std::string>());
        for (const std::string part : {"major", "minor", "patch"}) {
            std::string digits;
            std::getline(trainer, digits, '.');
            versions["trainer_" + part + "_version"] = std::stod(digits);
        }
        const auto &steps = manifest.at("reference").at("steps");
        if (steps.empty()) throw std::length_error("its reference trajectory has no steps");
        for (const auto &step : steps) {
            auto results = run_step(whole, step);
            for (const auto &[tensor, version] : versions) {
                if (results[tensor] != std::vector{version}) disagree(tensor);
            }
            for (const auto &stored : step.at("outputs").items()) {
                if (!outputs.count(stored.key())) disagree(stored.key());
            }
            check_step(whole, step, results, name_);
        }
    }
};

} // namespace rlserve::detail
