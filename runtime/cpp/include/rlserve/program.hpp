// An ONNX model, open on onnxruntime.
#pragma once

#include <string>
#include <string_view>

#include "tensors.hpp"

namespace rlserve::detail {

// Threads may run its session at the same time.
struct Program {
    Ort::Session session{nullptr};
    TensorTypes inputs, outputs;

    Program(const Ort::Env &env, std::string_view model, int threads) {
        Ort::SessionOptions options;
        options.SetIntraOpNumThreads(threads).SetInterOpNumThreads(1);
        options.AddConfigEntry("session.intra_op.allow_spinning", "0"); // Or idle threads burn a core between steps.
        session = Ort::Session(env, model.data(), model.size(), options);
        for (const auto &each : session.GetInputNames()) add(inputs, each, session.GetInputTypeInfo(inputs.size()));
        for (const auto &each : session.GetOutputNames()) add(outputs, each, session.GetOutputTypeInfo(outputs.size()));
    }

  private:
    static void add(TensorTypes &types, const std::string &name, const Ort::TypeInfo &info) {
        const auto tensor = info.GetTensorTypeAndShapeInfo();
        auto &type = types[name] = {tensor.GetElementType(), tensor.GetShape()};
        if (!type.shape.empty()) type.shape[0] = 1;
    }
};

} // namespace rlserve::detail
