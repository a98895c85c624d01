// A graph pass that spares a GPU the transposes around our ops.
//
// On a GPU, grappler moves a float32 model from channels last to channels first
// (tensorflow/core/grappler/optimizers/generic_layout_optimizer.cc). It converts only the ops that
// it knows, so ours end up between two transposes, each of which copies the whole map. Our ops take
// either layout, so this pass runs afterwards and converts them too:
//
//   before   convolution → to NHWC → our op (NHWC) → to NCHW → convolution
//   after    convolution →           our op (NCHW)           → convolution
//
// `fold` switches an op over by wrapping it in the opposite transposes, and `cancel_pairs` then
// removes those that undo each other. The graph is thus right even where none cancel.
//
// Grappler converts an op such as ReLU only if it follows one that was converted. So the
// activations after our ops would stay in the old layout. To prevent that, ops.py follows each
// output with a *probe*: a BiasAdd of next to nothing, which grappler does convert. This pass
// removes the probes.
#pragma once

#include <string>
#include <vector>

#include "tensorflow/core/common_runtime/optimization_registry.h"
#include "tensorflow/core/graph/algorithm.h"
#include "tensorflow/core/graph/node_builder.h"

namespace syncnorm {

class FoldTransposes : public tensorflow::GraphOptimizationPass {
  using Node = tensorflow::Node;
  using Edge = tensorflow::Edge;
  using Graph = tensorflow::Graph;
  using Order = std::vector<int>;

 public:
  absl::Status Run(const tensorflow::GraphOptimizationPassOptions& options) override {
    if (!options.graph) return absl::OkStatus();
    Graph& graph = **options.graph;
    std::vector<Node*> probes, ops;
    for (Node* node : graph.op_nodes()) {
      if (absl::StartsWith(node->type_string(), "SyncNorm")) ops.push_back(node);
      const bool named = absl::StrContains(node->name(), "syncnorm_layout_probe");
      if (named && node->type_string() == "BiasAdd") probes.push_back(node);
    }
    if (ops.empty() && probes.empty()) return absl::OkStatus();
    for (Node* probe : probes) TF_RETURN_IF_ERROR(bypass(graph, probe, *input(probe, 0)));
    for (Node* op : ops) TF_RETURN_IF_ERROR(fold(graph, op));
    TF_RETURN_IF_ERROR(cancel_pairs(graph));
    tensorflow::FixupSourceAndSinkEdges(&graph);
    return absl::OkStatus();
  }

 private:
  // Switches `op` to channels first, if its input is a transpose out of that layout. An op with
  // masks is left alone, since those would have to be transposed too.
  static absl::Status fold(Graph& graph, Node* op) {
    const Order to_last = order_of(input(op, 0)->src());
    const int rank = to_last.size();
    const auto number = [&](const char* name) {
      const tensorflow::AttrValue* found = op->attrs().Find(name);
      return found ? found->i() : 0;
    };
    Order wanted = {0}, to_first = {0, rank - 1};
    for (int axis = 2; axis < rank; ++axis) wanted.push_back(axis), to_first.push_back(axis - 1);
    wanted.push_back(1);
    if (to_last != wanted || number("first_axis") != rank - 1 || number("Nmasks")) {
      return absl::OkStatus();
    }
    tensorflow::NameRangeMap inputs, outputs;
    TF_RETURN_IF_ERROR(tensorflow::NameRangesForNode(op->attrs(), op->op_def(), &inputs, &outputs));
    const auto is_map = [](tensorflow::NameRangeMap& ranges, int index) {
      for (const char* name : {"x", "shortcuts", "dy", "out", "dshortcuts"}) {
        if (ranges[name].first <= index && index < ranges[name].second) return true;
      }
      return false;
    };
    for (const Edge* edge : edges(op->in_edges())) {
      if (is_map(inputs, edge->dst_input()))
        TF_RETURN_IF_ERROR(insert(graph, {edge}, to_first, op));
    }
    for (int output = 0; output < op->num_outputs(); ++output) {
      std::vector<const Edge*> uses;
      for (const Edge* edge : op->out_edges()) {
        if (edge->src_output() == output && is_map(outputs, output)) uses.push_back(edge);
      }
      if (!uses.empty()) TF_RETURN_IF_ERROR(insert(graph, uses, to_last, op));
    }
    op->AddAttr("first_axis", 1), op->AddAttr("last_axis", 1), op->ClearAttr("_output_shapes");
    return absl::OkStatus();
  }

  // Drops each transpose that undoes the one before it, and that one too if nothing else reads it.
  static absl::Status cancel_pairs(Graph& graph) {
    for (int id = 0; id < graph.num_node_ids(); ++id) {
      Node* second = graph.FindNodeId(id);
      const Order undo = second ? order_of(second) : Order();
      if (undo.empty()) continue;
      Node* first = input(second, 0)->src();
      const Order done = order_of(first);
      bool cancels = done.size() == undo.size();
      for (size_t axis = 0; cancels && axis < undo.size(); ++axis) {
        cancels = size_t(undo[axis]) < done.size() && size_t(done[undo[axis]]) == axis;
      }
      if (!cancels) continue;
      for (const Edge* edge : edges(first->in_edges())) {
        if (edge->IsControlEdge() && edge->src()->IsOp()) graph.AddControlEdge(edge->src(), second);
      }
      TF_RETURN_IF_ERROR(bypass(graph, second, *input(first, 0)));
      bool read = false;
      for (const Edge* edge : first->out_edges()) read |= !edge->dst()->IsSink();
      if (!read) graph.RemoveNode(first);
    }
    return absl::OkStatus();
  }

  // The order of the axes that a transpose gives. It is empty for any other node.
  static Order order_of(const Node* node) {
    if (node->type_string() != "Transpose" || !input(node, 1)->src()->IsConstant()) return {};
    tensorflow::Tensor order;
    const bool known = order.FromProto(input(node, 1)->src()->attrs().Find("value")->tensor());
    if (!known || order.dtype() != tensorflow::DT_INT32) return {};
    const int* axes = static_cast<const int*>(order.data());
    return Order(axes, axes + order.NumElements());
  }

  // Puts one transpose, on the device of `op`, into edges that carry the same tensor.
  static absl::Status insert(Graph& graph, const std::vector<const Edge*>& uses, const Order& order,
                             const Node* op) {
    tensorflow::Tensor value(tensorflow::DT_INT32,
                             tensorflow::TensorShape({int64_t(order.size())}));
    std::copy(order.begin(), order.end(), static_cast<int*>(value.data()));
    const auto builder = [&](const char* type) {
      return tensorflow::NodeBuilder(graph.NewName(op->name() + "/layout"), type);
    };
    Node *source = uses[0]->src(), *axes, *made;
    // An op's inputs must all be in the same frame of a while loop, and a constant with no input is
    // outside every loop. A control edge from the tensor's source puts it in the right one. The
    // edge starts before any transpose, because a transpose with such an edge could not be dropped.
    Node* anchor = source;
    while (!order_of(anchor).empty()) anchor = input(anchor, 0)->src();
    TF_RETURN_IF_ERROR(builder("Const")
                           .ControlInput(anchor)
                           .Attr("dtype", tensorflow::DT_INT32)
                           .Attr("value", value)
                           .Finalize(&graph, &axes));
    TF_RETURN_IF_ERROR(builder("Transpose")
                           .Input(source, uses[0]->src_output())
                           .Input(axes)
                           .Finalize(&graph, &made));
    for (Node* node : {axes, made}) node->set_assigned_device_name(op->assigned_device_name());
    for (const Edge* use : uses) {
      TF_RETURN_IF_ERROR(graph.UpdateEdge(made, 0, use->dst(), use->dst_input()));
    }
    return absl::OkStatus();
  }

  // Removes `node`. Its readers get what `instead` carries, and wait for all that it waited for.
  static absl::Status bypass(Graph& graph, Node* node, const Edge& instead) {
    for (const Edge* use : edges(node->out_edges())) {
      Node* reader = use->dst();
      for (const Edge* edge : node->in_edges()) {
        if (edge->IsControlEdge() && edge->src()->IsOp()) graph.AddControlEdge(edge->src(), reader);
      }
      if (use->IsControlEdge()) {
        graph.AddControlEdge(instead.src(), reader);
      } else {
        TF_RETURN_IF_ERROR(
            graph.UpdateEdge(instead.src(), instead.src_output(), reader, use->dst_input()));
      }
    }
    Node* constant = input(node, 1)->src();  // A transpose's order, or a probe's bias.
    graph.RemoveNode(node);
    if (constant->IsConstant() && constant->out_edges().empty()) graph.RemoveNode(constant);
    return absl::OkStatus();
  }

  static const Edge* input(const Node* node, int index) {
    const Edge* edge = nullptr;
    node->input_edge(index, &edge).IgnoreError();
    return edge;
  }

  // A copy, to walk while the graph changes.
  static std::vector<const Edge*> edges(const tensorflow::EdgeSet& set) {
    return {set.begin(), set.end()};
  }
};

static tensorflow::optimization_registration::OptimizationPassRegistration registration(
    tensorflow::OptimizationPassRegistry::POST_REWRITE_FOR_EXEC, 0,
    std::make_unique<FoldTransposes>(), "SyncNormFoldTransposes");

}  // namespace syncnorm
