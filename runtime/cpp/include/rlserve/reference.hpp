// Replays the reference trajectory: steps of inputs, with the outputs that the source framework gave.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

#include "encodings.hpp"
#include "errors.hpp"
#include "program.hpp"
#include "shortcuts.hpp"

namespace rlserve::detail {

// A program's outputs, by name.
using Results = std::map<std::string, std::vector<double>>;

inline Ort::Value stored_tensor(const nlohmann::json &stored, ONNXTensorElementDataType element) {
    const auto bytes = from_base64(stored.at("data").get<std::string>());
    auto value = new_tensor({element, stored.at("shape")});
    if (bytes.size() != value.GetTensorSizeInBytes()) throw std::length_error("a reference tensor's size is wrong");
    std::memcpy(value.GetTensorMutableRawData(), bytes.data(), bytes.size());
    return value;
}

inline std::vector<double> numbers(const Ort::Value &value) {
    const auto info = value.GetTensorTypeAndShapeInfo();
    const auto all = [&](const auto *first) { return std::vector<double>(first, first + info.GetElementCount()); };
    if (info.GetElementType() == float32) return all(value.GetTensorData<float>());
    if (info.GetElementType() == int32) return all(value.GetTensorData<std::int32_t>());
    return {}; // An agent does not offer an extra of any other type.
}

// Whether each input in `fixed` is filled with that value in this step.
inline bool fits(const nlohmann::json &step, const Fixed &fixed) {
    return std::all_of(fixed.begin(), fixed.end(), [&](const auto &input) {
        const auto values = numbers(stored_tensor(step.at("inputs").at(input.first), float32));
        return std::all_of(values.begin(), values.end(), [&](double value) { return value == input.second; });
    });
}

inline Results run_step(Program &program, const nlohmann::json &step) {
    Ort::IoBinding binding(program.session);
    for (const auto &[tensor, type] : program.inputs) {
        binding.BindInput(tensor.c_str(), stored_tensor(step.at("inputs").at(tensor), type.element));
    }
    const auto host = Ort::MemoryInfo::CreateCpu(OrtDeviceAllocator, OrtMemTypeDefault);
    for (const auto &[tensor, type] : program.outputs) binding.BindOutput(tensor.c_str(), host);
    program.session.Run(Ort::RunOptions(), binding);
    Results results;
    const auto values = binding.GetOutputValues();
    for (const auto &tensor : binding.GetOutputNames()) results.emplace(tensor, numbers(values[results.size()]));
    return results;
}

// Throws unless the step's outputs match, among those that the program computes.
inline void check_step(const Program &program, const nlohmann::json &step, const Results &results,
                       const std::string &name) {
    for (const auto &[tensor, stored] : step.at("outputs").items()) {
        if (!program.outputs.count(tensor)) continue;
        const auto expected = numbers(stored_tensor(stored, program.outputs.at(tensor).element));
        const double atol = stored.value("atol", 0.0), rtol = stored.value("rtol", 0.0);
        const auto is_close = [&](double a, double e) {
            return is_finite(a) && std::abs(a - e) <= atol + rtol * std::abs(e);
        };
        const auto &actual = results.at(tensor);
        if (!std::equal(actual.begin(), actual.end(), expected.begin(), expected.end(), is_close)) {
            fail<InvalidModelError>(name, " does not act as its source did: output ", tensor, " is off by more than ",
                                    atol, ". Export it again.");
        }
    }
}

} // namespace rlserve::detail
