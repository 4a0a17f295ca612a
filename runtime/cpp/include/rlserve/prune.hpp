// Cuts an ONNX model down to the nodes that one kind of call needs. onnxruntime runs every node that it is given,
// whichever outputs are asked for.
#pragma once

#include <algorithm>
#include <set>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "onnx.hpp"
#include "shortcuts.hpp"

namespace rlserve::detail {

using Names = std::set<std::string, std::less<>>;

// It copies every field that it has no need to change, so it knows nothing of ops, types or weights.
class Pruner {
  public:
    // A model that computes only `outputs`, with the stand-ins, and has only the inputs that it then reads.
    static std::string prune(std::string_view model, const StandIns &stand_ins, const Names &outputs) {
        std::string pruned;
        std::vector<protobuf::Field> graph;
        for (const auto &field : fields(model)) {
            if (field.is(onnx::model_graph)) {
                const auto part = fields(field.content); // Protobuf joins a message that is given in parts.
                graph.insert(graph.end(), part.begin(), part.end());
            } else if (!field.is(onnx::model_metadata)) {
                pruned += field.bytes;
            }
        }
        protobuf::append(pruned, onnx::model_graph, Pruner(stand_ins, outputs).main_graph(graph));
        return pruned;
    }

  private:
    static constexpr int deepest_subgraph = 100; // Protobuf itself reads no deeper.

    const StandIns &stand_ins_;
    const Names &outputs_;
    Names needed_;

    Pruner(const StandIns &stand_ins, const Names &outputs)
        : stand_ins_(stand_ins), outputs_(outputs), needed_(outputs) {}

    static std::vector<protobuf::Field> fields(std::string_view message) {
        if (auto found = protobuf::fields(message)) return std::move(*found);
        throw std::invalid_argument("its bytes do not form a graph");
    }

    // Whether one of the message's strings with this number is among `names`.
    static bool names_any(std::string_view message, int number, const Names &names) {
        const auto all = fields(message);
        return std::any_of(all.begin(), all.end(),
                           [&](const auto &field) { return field.is(number) && names.count(field.content); });
    }

    std::string main_graph(const std::vector<protobuf::Field> &graph) {
        // ONNX lists a node after those that it reads, so one pass from the end finds all that are needed.
        std::vector<std::string> nodes;
        for (auto field = graph.rbegin(); field != graph.rend(); ++field) {
            if (field->is(onnx::graph_node) && names_any(field->content, onnx::node_output, needed_)) {
                nodes.push_back(rewired_node(field->content, 0));
            }
        }
        std::string pruned;
        for (auto node = nodes.rbegin(); node != nodes.rend(); ++node) {
            protobuf::append(pruned, onnx::graph_node, *node);
        }
        for (const auto &field : graph) {
            if (!field.is(onnx::graph_node) && is_kept(field)) pruned += field.bytes;
        }
        return pruned;
    }

    bool is_kept(const protobuf::Field &field) const {
        if (field.is(onnx::graph_output)) return names_any(field.content, onnx::value_name, outputs_);
        if (field.is(onnx::graph_initializer)) return names_any(field.content, onnx::tensor_name, needed_);
        if (field.is(onnx::graph_input) || field.is(onnx::graph_value_info)) {
            return names_any(field.content, onnx::value_name, needed_);
        }
        return true;
    }

    // The node, reading the stand-ins. What it reads becomes needed.
    std::string rewired_node(std::string_view node, int depth) {
        std::string rewired;
        for (const auto &field : fields(node)) {
            if (field.is(onnx::node_input) && !field.content.empty()) { // An empty name is an input left out.
                const auto stand_in = stand_ins_.find(field.content);
                const auto name = stand_in == stand_ins_.end() ? field.content : std::string_view(stand_in->second);
                needed_.emplace(name);
                protobuf::append(rewired, onnx::node_input, name);
            } else if (field.is(onnx::node_attribute)) {
                protobuf::append(rewired, onnx::node_attribute, rewired_attribute(field.content, depth));
            } else {
                rewired += field.bytes;
            }
        }
        return rewired;
    }

    // The body of an If, Loop or Scan is an attribute, and may read any outer tensor by name.
    std::string rewired_attribute(std::string_view attribute, int depth) {
        std::string rewired;
        for (const auto &field : fields(attribute)) {
            if (field.is(onnx::attribute_graph) || field.is(onnx::attribute_graphs)) {
                protobuf::append(rewired, field.tag / 8, rewired_subgraph(field.content, depth + 1));
            } else {
                rewired += field.bytes;
            }
        }
        return rewired;
    }

    std::string rewired_subgraph(std::string_view graph, int depth) {
        if (depth > deepest_subgraph) throw std::length_error("its subgraphs are nested too deeply");
        std::string rewired;
        for (const auto &field : fields(graph)) {
            if (field.is(onnx::graph_node)) {
                protobuf::append(rewired, onnx::graph_node, rewired_node(field.content, depth));
            } else {
                rewired += field.bytes;
            }
        }
        return rewired;
    }
};

} // namespace rlserve::detail
