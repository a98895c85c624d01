// The four steps of norm.h as TensorFlow ops, which core/native/ops.py calls. An op checks the
// shapes, allocates the outputs, and describes both as a `Norm` and some `Map`s. The arithmetic is
// in the library of the op's device: cpu.cc or gpu.cc.
//
// This is the only source that is compiled with TensorFlow's headers, which are slow to parse. So
// it also includes the ops of the two exchanges, and the graph pass of layout_pass.h.
#include <atomic>

#include "gpu_exchange_op.h"
#include "host.h"
#include "layout_pass.h"
#include "team.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/framework/resource_mgr.h"
#include "tensorflow/core/framework/resource_var.h"
#include "tensorflow/core/framework/shape_inference.h"
#include "xla/stream_executor/stream.h"

#ifdef __linux__
#include "exchange_ops.h"
#endif

constexpr int kWatchdogSlots = 4096;

// library.py loads the libraries of kernels, and stores their entry points in `syncnorm_kernels`:
// the CPU's, and then the GPU's.
//
// Python cannot see where a running step waits, so the ops tell the watchdog (in backends/) through
// `syncnorm_waiting`. Each message has a slot, which is set from the step that makes it until the
// step that reads its total. Every such step writes its slot's number to slot 0, as progress.
extern "C" {
__attribute__((visibility("default"))) syncnorm::RunStep* syncnorm_kernels[2];
__attribute__((visibility("default"))) std::atomic<int> syncnorm_waiting[kWatchdogSlots];
}

EXPORT bool syncnorm_has_avx2() {
#ifdef __x86_64__
  // Every processor that has these two has F16C as well.
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#else
  return false;
#endif
}

namespace syncnorm {
namespace {

namespace tf = tensorflow;
using Status = absl::Status;

// Where an argument's tensors lie among an op's inputs or outputs. An op may lack the argument.
struct Range {
  int start = 0, stop = 0;
  int size() const { return stop - start; }
  explicit operator bool() const { return stop > start; }
};

// What is fixed when an op is made: its attributes, and where its arguments lie. One class serves
// all the ops, and does a piece of work if the op has the argument for it.
struct OpSettings {
  bool gpu, shared;
  int first_axis, last_axis;  // Of the channels.
  int64_t groups, start;
  float epsilon, leak, cap;
  int activation;
  Range x, masks, shortcuts, dy, gamma, beta, moments, dmoments, total, sent, forward_total,
      position;
  Range header, rate, moving;
  Range out, dshortcuts, message, new_moments, dgamma, dbeta, matched;
};

Status check(bool holds, const char* what) {
  return holds ? Status() : absl::InvalidArgumentError(absl::StrCat("tf_syncnorm: ", what));
}

// One execution of an op. It is also the `Host` through which the kernels reach TensorFlow.
class Call final : public Host {
 public:
  Call(Step step, const OpSettings& settings, tf::OpKernelContext* context)
      : step_(step), s_(settings), c_(context), maps_(settings.x.size(), Map{}) {}

  Status run() {
    TF_RETURN_IF_ERROR(describe());
    for (int i = 0; i < s_.x.size(); ++i) TF_RETURN_IF_ERROR(read_map(i));
    TF_RETURN_IF_ERROR(read_vectors());
    TF_RETURN_IF_ERROR(s_.message ? make_message() : read_total());
    for (int i = 0; i < s_.moving.size(); ++i) TF_RETURN_IF_ERROR(prepare_moving(i));
    RunStep* kernels = syncnorm_kernels[s_.gpu];
    const char* error = "they are not loaded for this device";
    if (kernels) error = kernels(step_, norm_, maps_.data(), maps_.size(), *this);
    TF_RETURN_IF_ERROR(allocated_);
    if (error) return absl::InternalError(absl::StrCat("tf_syncnorm's kernels failed: ", error));
    for (int i = 0; i < s_.moving.size(); ++i) {
      tf::mutex_lock lock(*variables_[i]->mu());
      *variables_[i]->tensor() = moved_[i];
    }
    return Status();
  }

  void* scratch(Index bytes) override {
    allocated_ = c_->allocate_temp(tf::DT_INT8, tf::TensorShape({int64_t(bytes + 1)}), &scratch_);
    return allocated_.ok() ? scratch_.data() : nullptr;
  }

  void parallel_for(Index tasks, Index cost, void (*work)(void*, Index), void* state) override {
    const auto* threads = c_->device()->tensorflow_cpu_worker_threads();
    // To wake a thread costs about as much as the work on this many elements.
    constexpr Index kWorthAThread = 40000;
    const Index size =
        least<Index>(least<Index>(threads->num_threads, tasks), 1 + tasks * cost / kWorthAThread);
    // A step that applies reads the same map as the step before it, whose last tasks are still in
    // the cache. So it takes the tasks in reverse, and starts with those.
    const bool backwards = step_ == kApply || step_ == kBackwardApply;
    if (size > 1)
      return Team::parallel_for({tasks, backwards, work, state}, size, *threads->workers);
    for (Index task = 0; task < tasks; ++task) work(state, backwards ? tasks - 1 - task : task);
  }

  void* stream() override {
    return s_.gpu ? c_->op_device_context()->stream()->platform_specific_handle().stream : nullptr;
  }

 private:
  const tf::Tensor& input(Range range, int index = 0) const {
    return c_->input(range.start + index);
  }

  // Fills in the sizes and settings of `norm_`.
  Status describe() {
    const tf::Tensor& x = input(s_.x);
    const bool axes = (s_.groups > 0) <= s_.first_axis && s_.first_axis <= s_.last_axis;
    TF_RETURN_IF_ERROR(check(axes && s_.last_axis < x.dims(), "the input lacks the channel axes."));
    norm_.type = x.dtype() == tf::DT_FLOAT  ? kFloat32
                 : x.dtype() == tf::DT_HALF ? kFloat16
                                            : kBfloat16;
    norm_.segments = s_.groups ? x.dim_size(0) : 1;
    norm_.channels = product(x, s_.first_axis, s_.last_axis + 1);
    const bool divides = !s_.groups || (norm_.channels % s_.groups == 0 && !s_.shared);
    TF_RETURN_IF_ERROR(check(norm_.channels && divides, "the groups do not fit the channels."));
    norm_.group_size = s_.groups ? norm_.channels / s_.groups : 1;
    norm_.epsilon = s_.epsilon, norm_.leak = s_.leak, norm_.cap = s_.cap;
    norm_.activation = Activation(s_.activation);
    norm_.shared = s_.shared, norm_.start = s_.start, norm_.table_rows = 1;
    if (s_.position) {
      const auto position = input(s_.position).flat<int32_t>();
      const bool fits = position.size() == 2 && 0 <= position(1) && position(1) < position(0);
      TF_RETURN_IF_ERROR(check(fits, "this replica belongs to no group."));
      norm_.table_rows = position(0), norm_.own_row = position(1);
    }
    if (s_.header) {
      // The input holds the header's fields up to the checksum, and then the watchdog's slot.
      const auto header = input(s_.header).flat<int32_t>();
      TF_RETURN_IF_ERROR(check(header.size() == kChecksumField + 1 && s_.shared, "a bad header."));
      for (int i = 0; i < kChecksumField; ++i) norm_.header[i] = header(i);
      norm_.sealed = true;
      const int slot = unsigned(header(kChecksumField)) % kWatchdogSlots;
      syncnorm_waiting[slot] = bool(s_.message);
      syncnorm_waiting[0] = slot;
    }
    return Status();
  }

  static Index product(const tf::Tensor& x, int first, int end) {
    Index found = 1;
    for (int axis = first; axis < end; ++axis) found *= x.dim_size(axis);
    return found;
  }

  Status read_map(int i) {
    const tf::Tensor& x = input(s_.x, i);
    Map& map = maps_[i];
    TF_RETURN_IF_ERROR(check(x.dims() == input(s_.x).dims() &&
                                 product(x, s_.first_axis, s_.last_axis + 1) == norm_.channels &&
                                 (!s_.groups || x.dim_size(0) == norm_.segments),
                             "the maps differ in their rank or channels."));
    map.x = x.data(), map.inner = 1;
    if (x.NumElements()) {
      map.outer = product(x, s_.groups > 0, s_.first_axis);
      map.inner = product(x, s_.last_axis + 1, x.dims());
    }
    for (auto [range, data] : {std::pair(s_.shortcuts, &map.shortcut), std::pair(s_.dy, &map.dy)}) {
      if (!range) continue;
      TF_RETURN_IF_ERROR(check(i < range.size() && input(range, i).shape() == x.shape(),
                               "a shortcut or a gradient lacks the shape of the input."));
      *data = input(range, i).data();
    }
    // A list of inputs cannot have gaps, so a scalar stands for a map that has no mask.
    if (i < s_.masks.size() && input(s_.masks, i).dims()) {
      const Index size = input(s_.masks, i).NumElements();
      map.mask = static_cast<const bool*>(input(s_.masks, i).data());
      map.mask_has_channels = size == x.NumElements();
      TF_RETURN_IF_ERROR(check(map.mask_has_channels || size * norm_.channels == x.NumElements(),
                               "a mask lacks the shape of the input."));
    }
    if (s_.dshortcuts) TF_RETURN_IF_ERROR(make(s_.dshortcuts.start + i, x.shape(), map.dshortcut));
    if (!s_.out) return Status();
    if (!s_.dy) return make(s_.out.start + i, x.shape(), map.out);
    // Each element of dy is read just before the same element of dx is written, so dx can take dy's
    // memory if no other op needs it.
    tf::Tensor* dx;
    TF_RETURN_IF_ERROR(
        c_->forward_input_or_allocate_output({s_.dy.start + i}, s_.out.start + i, x.shape(), &dx));
    map.out = dx->data();
    return Status();
  }

  template <class T>
  Status make(int output, const tf::TensorShape& shape, T*& data) {
    tf::Tensor* made;
    TF_RETURN_IF_ERROR(c_->allocate_output(output, shape, &made));
    data = static_cast<T*>(made->data());
    return Status();
  }

  template <class T>
  Status read(Range range, Index size, T*& data) const {
    if (!range) return Status();
    data = static_cast<T*>(input(range).data());
    return check(input(range).NumElements() == size, "a weight does not fit the channels.");
  }

  // The shape of `parts` statistics, stacked: (parts, the samples in group norm, the channel axes).
  tf::TensorShape stack_shape(int parts) const {
    tf::TensorShape shape({parts});
    if (s_.groups) shape.AddDim(norm_.segments);
    for (int axis = s_.first_axis; axis <= s_.last_axis; ++axis) {
      shape.AddDim(input(s_.x).dim_size(axis));
    }
    return shape;
  }

  Status read_vectors() {
    const Index moments = 4 * norm_.segments * norm_.channels;
    TF_RETURN_IF_ERROR(read(s_.gamma, norm_.channels, norm_.gamma));
    TF_RETURN_IF_ERROR(read(s_.beta, norm_.channels, norm_.beta));
    TF_RETURN_IF_ERROR(read(s_.moments, moments, norm_.moments));
    TF_RETURN_IF_ERROR(read(s_.dmoments, moments, norm_.dmoments));
    TF_RETURN_IF_ERROR(read(s_.rate, 1, norm_.rate));
    if (s_.dgamma) TF_RETURN_IF_ERROR(make(s_.dgamma.start, input(s_.gamma).shape(), norm_.dgamma));
    if (s_.dbeta) TF_RETURN_IF_ERROR(make(s_.dbeta.start, input(s_.beta).shape(), norm_.dbeta));
    return s_.new_moments ? make(s_.new_moments.start, stack_shape(4), norm_.moments) : Status();
  }

  // The values that a message has for each channel, as listed at the top of channels.h.
  int parts() const { return step_ >= kBackwardSums ? 2 : s_.shared ? 3 : 4; }

  Index message_size(Index channels) const {
    return (norm_.sealed ? kHeaderSize : 0) +
           parts() * norm_.table_rows * norm_.segments * channels;
  }

  Status check_precision(tf::DataType type) const {
    return check((type == tf::DT_DOUBLE) == (parts() == 3), "a message has the wrong precision.");
  }

  Status make_message() {
    TF_RETURN_IF_ERROR(check_precision(c_->expected_output_dtype(s_.message.start)));
    if (s_.forward_total) {
      norm_.forward_total = static_cast<const double*>(input(s_.forward_total).data());
      norm_.forward_size = input(s_.forward_total).NumElements();
      TF_RETURN_IF_ERROR(check(norm_.forward_size > kHeaderSize, "a message is too short."));
    }
    const tf::TensorShape flat({int64_t(message_size(norm_.channels))});
    return make(s_.message.start, s_.shared ? flat : stack_shape(parts()), norm_.message);
  }

  Status read_total() {
    const tf::Tensor& total = input(s_.total);
    TF_RETURN_IF_ERROR(check_precision(total.dtype()));
    const bool whole =
        s_.start >= 0 && total.NumElements() >= message_size(s_.start + norm_.channels);
    TF_RETURN_IF_ERROR(check(whole && norm_.sealed == bool(s_.sent), "a message is too short."));
    norm_.total = total.data();
    TF_RETURN_IF_ERROR(read(s_.sent, total.NumElements(), norm_.sent));
    return s_.matched ? make(s_.matched.start, tf::TensorShape(), norm_.matched) : Status();
  }

  // Finds a moving statistic, and the memory for its new value. Reading a variable shares its
  // buffer and makes no copy, so an update in place would change a value that another op has
  // already read. The update is thus in place only if nobody else holds the buffer.
  Status prepare_moving(int i) {
    const tf::ResourceHandle& handle = input(s_.moving, i).flat<tf::ResourceHandle>()(0);
    TF_RETURN_IF_ERROR(tf::LookupResource(c_, handle, &variables_[i]));
    tf::mutex_lock lock(*variables_[i]->mu());
    const tf::Tensor& old = *variables_[i]->tensor();
    const bool fits = variables_[i]->is_initialized && old.dtype() == tf::DT_FLOAT &&
                      old.NumElements() == norm_.channels && !s_.groups;
    TF_RETURN_IF_ERROR(check(fits, "a moving statistic does not fit the channels."));
    if (old.RefCountIsOne()) {
      moved_[i] = old;
    } else {
      TF_RETURN_IF_ERROR(c_->allocate_temp(tf::DT_FLOAT, old.shape(), &moved_[i]));
    }
    moving_[i] = old;
    norm_.moving[i] = static_cast<const float*>(moving_[i].data());
    norm_.moved[i] = static_cast<float*>(moved_[i].data());
    return Status();
  }

  const Step step_;
  const OpSettings& s_;
  tf::OpKernelContext* const c_;
  Norm norm_ = {};
  std::vector<Map> maps_;
  tf::core::RefCountPtr<tf::Var> variables_[2];
  tf::Tensor scratch_, moving_[2], moved_[2];
  Status allocated_;
};

template <Step step>
class Kernel : public tf::OpKernel {
 public:
  explicit Kernel(tf::OpKernelConstruction* c) : OpKernel(c) {
    s_.gpu = c->device_type() == tf::DEVICE_GPU;
#define ATTRIBUTE(name) OP_REQUIRES_OK(c, c->GetAttr(#name, &s_.name));
    ATTRIBUTE(shared) ATTRIBUTE(first_axis) ATTRIBUTE(last_axis) ATTRIBUTE(groups) ATTRIBUTE(start);
    ATTRIBUTE(epsilon) ATTRIBUTE(activation) ATTRIBUTE(leak) ATTRIBUTE(cap);
#define IN(name) InputRange(#name, &s_.name.start, &s_.name.stop).IgnoreError();
    IN(x) IN(masks) IN(shortcuts) IN(dy) IN(gamma) IN(beta) IN(moments) IN(dmoments) IN(total);
    IN(sent) IN(forward_total) IN(position) IN(header) IN(rate) IN(moving);
#define OUT(name) OutputRange(#name, &s_.name.start, &s_.name.stop).IgnoreError();
    OUT(out) OUT(dshortcuts) OUT(message) OUT(new_moments) OUT(dgamma) OUT(dbeta) OUT(matched);
    OP_REQUIRES_OK(c, check(s_.moving.size() <= 2, "there are only two moving statistics."));
  }

  void Compute(tf::OpKernelContext* c) override { OP_REQUIRES_OK(c, Call(step, s_, c).run()); }

  // The executor hands an "expensive" op to another thread whenever a cheap one is ready too
  // (`ScheduleReady` in tensorflow/core/common_runtime/executor.cc). That thread must wake first,
  // and lacks the map in its cache. So these ops call themselves cheap. A large map still gets
  // several threads, from `parallel_for`.
  bool IsExpensive() override { return false; }

 private:
  OpSettings s_;
};

// Grappler needs the shapes of the maps and weights, and cannot see what Python sets. Those of the
// other outputs depend on the message's layout, so ops.py sets them.
Status infer_shapes(tf::shape_inference::InferenceContext* c) {
  for (int i = 0; i < c->num_outputs(); ++i) c->set_output(i, c->UnknownShape());
  const char* alike[][2] = {
      {"out", "x"}, {"dshortcuts", "shortcuts"}, {"dgamma", "gamma"}, {"dbeta", "beta"}};
  for (auto [output, input] : alike) {
    std::vector<tf::shape_inference::ShapeHandle> shapes;
    if (c->input(input, &shapes).ok()) c->set_output(output, shapes).IgnoreError();
  }
  return Status();
}

// TensorFlow's ops have no optional inputs, so an optional tensor is a list of one or none.
// LIST(gamma, float) declares the input `gamma` and its length, the attribute `Ngamma`.
#define LIST(name, type) Attr("N" #name ": int >= 0").Input(#name ": N" #name " * " #type)
#define OP(name)                          \
  REGISTER_OP(name)                       \
      .SetShapeFn(infer_shapes)           \
      .Attr("shared: bool")               \
      .Attr("first_axis: int")            \
      .Attr("last_axis: int")             \
      .Attr("groups: int >= 0")           \
      .Attr("start: int")                 \
      .Attr("width: int")                 \
      .Attr("epsilon: float")             \
      .Attr("activation: int")            \
      .Attr("leak: float")                \
      .Attr("cap: float")                 \
      .Attr("T: {float, half, bfloat16}") \
      .Attr("Nx: int >= 1")               \
      .Input("x: Nx * T")                 \
      .LIST(position, int32)              \
      .LIST(header, int32)
#define WEIGHTS LIST(shortcuts, T).LIST(gamma, float).LIST(beta, float)
#define TOTAL(type) Input("total: " #type).LIST(sent, type).Output("out: Nx * T")
#define APPLY                        \
  WEIGHTS.Attr("M: {float, double}") \
      .TOTAL(M)                      \
      .Output("new_moments: float")  \
      .Output("matched: Nsent * bool")
#define BACKWARD LIST(masks, bool).WEIGHTS.Input("dy: Nx * T").Input("moments: float")

// clang-format off
OP("SyncNormStatistics").LIST(masks, bool).Attr("M: {float, double}")
    .Output("message: M");
OP("SyncNormApply").APPLY;
OP("SyncNormApplyAndMove").APPLY.Input("rate: float").LIST(moving, resource);
OP("SyncNormBackwardSums").BACKWARD.LIST(dmoments, float).LIST(forward_total, double)
    .Output("message: float").Output("dgamma: Ngamma * float").Output("dbeta: Nbeta * float");
OP("SyncNormBackwardApply").BACKWARD.TOTAL(float)
    .Output("dshortcuts: Nshortcuts * T").Output("matched: Nsent * bool");
// clang-format on

// The kernels must be registered after the ops. Another thread may validate the registry while this
// library loads, and a kernel whose op is unknown would end the process
// (`ValidateKernelRegistrations` in tensorflow/core/framework/op_kernel.h). `position` and `header`
// are read by the host, so they stay in its memory.
#define KERNELS(name, step)                                                 \
  REGISTER_KERNEL_BUILDER(Name(name).Device(tf::DEVICE_CPU), Kernel<step>); \
  REGISTER_KERNEL_BUILDER(                                                  \
      Name(name).Device(tf::DEVICE_GPU).HostMemory("position").HostMemory("header"), Kernel<step>)
KERNELS("SyncNormStatistics", kStatistics);
KERNELS("SyncNormApply", kApply);
KERNELS("SyncNormApplyAndMove", kApply);
KERNELS("SyncNormBackwardSums", kBackwardSums);
KERNELS("SyncNormBackwardApply", kBackwardApply);

}  // namespace
}  // namespace syncnorm
