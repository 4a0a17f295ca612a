// A policy's graph on onnxruntime, once it is seen to agree with its manifest.
#pragma once

#include <onnxruntime_cxx_api.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>
#include <numeric>
#include <sstream>
#include <string>
#include <vector>

#include "manifest.hpp"

namespace rlserve::detail {

constexpr auto float32 = Ort::TypeToTensorType<float>::type, int32 = Ort::TypeToTensorType<std::int32_t>::type,
               uint8 = Ort::TypeToTensorType<std::uint8_t>::type;

// With a batch axis of 1.
struct TensorType {
    ONNXTensorElementDataType element;
    std::vector<std::int64_t> shape;

    bool operator==(const TensorType &other) const { return element == other.element && shape == other.shape; }
    std::size_t size() const { return std::accumulate(shape.begin(), shape.end(), std::size_t{1}, std::multiplies()); }
};

using TensorTypes = std::map<std::string, TensorType, std::less<>>;

inline Ort::Value new_tensor(const TensorType &type) {
    Ort::AllocatorWithDefaultOptions allocator;
    auto value = Ort::Value::CreateTensor(allocator, type.shape.data(), type.shape.size(), type.element);
    std::memset(value.GetTensorMutableRawData(), 0, value.GetTensorSizeInBytes());
    return value;
}

inline bool is_nan(double value) {
    std::uint64_t bits;
    std::memcpy(&bits, &value, sizeof bits);
    return bits << 1 > std::uint64_t{0x7ff} << 53;
}

// By its bits too, because games build with -ffast-math, under which std::isfinite is always true.
inline bool is_finite(double value) {
    std::uint64_t bits;
    std::memcpy(&bits, &value, sizeof bits);
    volatile std::uint64_t exponent = bits >> 52 & 0x7FF;
    return exponent != 0x7FF;
}

struct Graph {
    nlohmann::json manifest;
    std::vector<Entry> observations, actions, state;
    TensorTypes inputs, outputs;
    Ort::Env env{ORT_LOGGING_LEVEL_FATAL, "rlserve"}; // Failures reach the caller as exceptions.
    Ort::Session session{nullptr};

    Graph(std::string_view bytes, const std::string &name, int threads, bool verify)
        : manifest(read_manifest(bytes, name, verify)), observations(manifest.at("observations")),
          actions(manifest.at("actions")), state(manifest.value("state", std::vector<Entry>{})) {
        env.DisableTelemetryEvents();
        Ort::SessionOptions options;
        options.SetIntraOpNumThreads(threads).SetInterOpNumThreads(1);
        options.AddConfigEntry("session.intra_op.allow_spinning", "0"); // Or idle threads burn a core between steps.
        session = Ort::Session(env, bytes.data(), bytes.size(), options);
        for (const auto &each : session.GetInputNames()) add(inputs, each, session.GetInputTypeInfo(inputs.size()));
        for (const auto &each : session.GetOutputNames()) add(outputs, each, session.GetOutputTypeInfo(outputs.size()));
        check_tensors(name);
        if (verify) replay(name);
    }

  private:
    static void add(TensorTypes &types, const std::string &name, const Ort::TypeInfo &info) {
        const auto tensor = info.GetTensorTypeAndShapeInfo();
        auto &type = types[name] = {tensor.GetElementType(), tensor.GetShape()};
        if (!type.shape.empty()) type.shape[0] = 1;
    }

    [[noreturn]] static void disagree(const std::string &name, const std::string &tensor) {
        fail<InvalidModelError>(name, " disagrees with its manifest about '", tensor, "'. Export it again.");
    }

    // An agent sizes its loops from the manifest and its buffers from the graph, so this runs even without `verify`.
    void check_tensors(const std::string &name) const {
        for (const auto *entries : {&observations, &actions, &state}) {
            for (const auto &entry : *entries) {
                const auto clashes = [&](const Entry &each) {
                    return each.name == entry.name || each.tensor == entry.tensor;
                };
                if (std::count_if(entries->begin(), entries->end(), clashes) > 1) disagree(name, entry.tensor);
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
                disagree(name, entry.tensor);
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
                if (!among.count(tensor) || !(among.at(tensor) == type)) disagree(name, tensor);
            }
        };
        require(in, inputs), require(inputs, in), require(out, outputs);
    }

    Ort::Value stored_tensor(const nlohmann::json &stored, const TensorType &type) const {
        const auto bytes = from_base64(stored.at("data").get<std::string>());
        auto value = new_tensor({type.element, stored.at("shape")});
        if (bytes.size() != value.GetTensorSizeInBytes()) throw std::length_error("a reference tensor's size is wrong");
        std::memcpy(value.GetTensorMutableRawData(), bytes.data(), bytes.size());
        return value;
    }

    static std::vector<double> numbers(const Ort::Value &value) {
        const auto info = value.GetTensorTypeAndShapeInfo();
        const auto all = [&](const auto *first) { return std::vector<double>(first, first + info.GetElementCount()); };
        if (info.GetElementType() == float32) return all(value.GetTensorData<float>());
        if (info.GetElementType() == int32) return all(value.GetTensorData<std::int32_t>());
        return {}; // An agent does not offer an extra of any other type.
    }

    // Runs the reference trajectory, and checks the version outputs on the way.
    void replay(const std::string &name) {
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
            Ort::IoBinding binding(session);
            for (const auto &[tensor, type] : inputs) {
                binding.BindInput(tensor.c_str(), stored_tensor(step.at("inputs").at(tensor), type));
            }
            const auto host = Ort::MemoryInfo::CreateCpu(OrtDeviceAllocator, OrtMemTypeDefault);
            for (const auto &[tensor, type] : outputs) binding.BindOutput(tensor.c_str(), host);
            session.Run(Ort::RunOptions(), binding);
            std::map<std::string, std::vector<double>> results;
            const auto values = binding.GetOutputValues();
            for (const auto &tensor : binding.GetOutputNames())
                results.emplace(tensor, numbers(values[results.size()]));

            for (const auto &[tensor, version] : versions) {
                if (results[tensor] != std::vector{version}) disagree(name, tensor);
            }
            for (const auto &[tensor, stored] : step.at("outputs").items()) {
                const auto expected = numbers(stored_tensor(stored, outputs.at(tensor)));
                const double atol = stored.value("atol", 0.0), rtol = stored.value("rtol", 0.0);
                const auto is_close = [&](double a, double e) {
                    return is_finite(a) && std::abs(a - e) <= atol + rtol * std::abs(e);
                };
                const auto &actual = results[tensor];
                if (!std::equal(actual.begin(), actual.end(), expected.begin(), expected.end(), is_close)) {
                    fail<InvalidModelError>(name, " does not act as its source did: output ", tensor,
                                            " is off by more than ", atol, ". Export it again.");
                }
            }
        }
    }
};

} // namespace rlserve::detail
