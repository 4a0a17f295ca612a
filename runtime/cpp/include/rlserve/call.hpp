// A program, tied to the tensors that it reads and writes.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "program.hpp"

namespace rlserve::detail {

using Tensors = std::map<std::string, Ort::Value>;

// The program and the tensors must outlive it. It ignores the tensors that the program has no use for.
class Call {
  public:
    Call() = default;

    Call(const Program &program, const Tensors &inputs, const Tensors &outputs) : session_(program.session) {
        for (const auto &[name, type] : program.inputs) {
            input_names_.push_back(name.c_str());
            inputs_.push_back(inputs.at(name));
        }
        for (const auto &[name, type] : program.outputs) {
            output_names_.push_back(name.c_str());
            outputs_.push_back(outputs.at(name));
        }
    }

    // Fills the outputs, or throws Ort::Exception. Only onnxruntime's C function takes tensors that calls share.
    void run(const Ort::RunOptions &options) {
        Ort::ThrowOnError(Ort::GetApi().Run(session_, options, input_names_.data(), inputs_.data(), inputs_.size(),
                                            output_names_.data(), outputs_.size(), outputs_.data()));
    }

  private:
    OrtSession *session_ = nullptr;
    std::vector<const char *> input_names_, output_names_;
    std::vector<const OrtValue *> inputs_;
    std::vector<OrtValue *> outputs_;
};

} // namespace rlserve::detail
