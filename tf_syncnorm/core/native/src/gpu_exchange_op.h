// The TensorFlow op of the exchange between the GPUs of one process (gpu_exchange.cc).
//
// No GPU's wait may be queued until all have queued their sends, so the ops of one message meet on
// the host. Each GPU's op queues its send, and leaves its `done` callback at a `Meeting`. The last
// to arrive queues the delivery for all, and ends them all. So the ops wait for each other but for
// no GPU, and hold none of the executor's threads as they wait.
//
// ops.cc includes this file, so that TensorFlow's headers, which take most of the build's time, are
// compiled once.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <tuple>
#include <utility>
#include <vector>

#include "gpu_exchange.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/framework/resource_mgr.h"
#include "tensorflow/core/framework/resource_var.h"
#include "tensorflow/core/framework/shape_inference.h"
#include "xla/stream_executor/stream.h"

// Python sets it to the function in the GPU's library.
extern "C" {
__attribute__((visibility("default"))) syncnorm::OpenGpuMessage* syncnorm_open_gpu_message;
}

namespace syncnorm::gpu_exchange {

namespace tf = tensorflow;

// An op that has sent, and waits for the others.
struct Arrival {
  // The GPU's copy of the table. TensorFlow's allocator takes memory back as soon as the host drops
  // it, and trusts the stream's order for the rest. If it were dropped before the delivery is
  // queued, another op could be given it, and the delivery would then overwrite that op's data.
  tf::Tensor table;
  tf::OpKernelContext* context;
  tf::CancellationToken token;
  tf::AsyncOpKernel::DoneCallback done;

  // TensorFlow's `DeregisterCallback` waits for a cancellation that is under way, and this may be
  // called from inside one. `TryDeregisterCallback` returns at once
  // (xla/tsl/framework/cancellation.h).
  void end(const absl::Status& status) const {
    if (auto* manager = context->cancellation_manager()) manager->TryDeregisterCallback(token);
    if (!status.ok()) context->SetStatus(status);
    done();
  }
};

// Where the ops of one message meet. Once it has failed, it takes no more arrivals.
struct Meeting {
  std::unique_ptr<GpuMessage> message;
  std::set<int> ranks;  // Of the ops that have joined, whether or not they have sent.
  std::vector<Arrival> arrivals;
  absl::Status status;
};

// Which ops meet: the ids of the step, of its loop and of the loop's iteration, and a hash of the
// message's name. With the name alone, an op could meet one of a step on another thread, of an
// overlapping iteration, or of an earlier step that failed.
using Key = std::tuple<int64_t, uint64_t, int64_t, size_t>;

// It guards the map and every meeting in it, so exactly one op finds itself the last. No op is
// ended while it is held, because `done` may run the next message's op on the same thread.
inline std::mutex mutex;
inline std::map<Key, std::shared_ptr<Meeting>> meetings;

inline absl::Status failure(const char* error) {
  if (!error) return absl::OkStatus();
  return absl::InternalError(absl::StrCat("tf_syncnorm's exchange between GPUs failed: ", error));
}

// Closes a meeting that cannot be completed, and ends the ops that wait there. Those that are still
// sending will find the status. If the meeting is no longer in the map, it has failed already or is
// being delivered, and its ops must not be ended twice.
inline void fail(const Key& key, Meeting& meeting, const absl::Status& status) {
  std::vector<Arrival> waiting;
  {
    const std::lock_guard<std::mutex> lock(mutex);
    const auto open = meetings.find(key);
    if (open == meetings.end() || open->second.get() != &meeting) return;
    meeting.status = status, waiting.swap(meeting.arrivals);
    meetings.erase(open);
  }
  for (const Arrival& arrival : waiting) arrival.end(status);
}

class Kernel : public tf::AsyncOpKernel {
 public:
  explicit Kernel(tf::OpKernelConstruction* c) : AsyncOpKernel(c) {
    OP_REQUIRES_OK(c, c->GetAttr("group", &group_));
    std::string key;
    OP_REQUIRES_OK(c, c->GetAttr("key", &key));
    OP_REQUIRES_OK(c, c->GetAttr("rank", &rank_));
    OP_REQUIRES_OK(c, c->GetAttr("size", &size_));
    OP_REQUIRES_OK(c, c->GetAttr("delay_ms", &delay_ms_));
    OP_REQUIRES_OK(c, failure(rank_ < size_ ? nullptr : "this GPU is not in the group"));
    OP_REQUIRES_OK(c, failure(syncnorm_open_gpu_message ? nullptr : "it is not loaded"));
    key_ = std::hash<std::string>()(key + group_);
  }

  void ComputeAsync(tf::OpKernelContext* c, DoneCallback done) override {
    Arrival own = {{}, c, tf::CancellationManager::kInvalidToken, std::move(done)};
    ExchangeRows rows = {};
    OP_REQUIRES_OK_ASYNC(c, allocate(c, rows, own.table), own.done);
    const Key key(c->step_id(), c->frame_iter().frame_id, c->frame_iter().iter_id, key_);
    std::shared_ptr<Meeting> meeting;
    if (const absl::Status joined = join(key, meeting); !joined.ok()) {
      return fail(key, *meeting, joined), own.end(joined);
    }

    // An error elsewhere in the step may keep another GPU's op from ever running. This op would
    // then wait for ever, and the step with it. So it ends when TensorFlow cancels the step.
    if (tf::CancellationManager* manager = c->cancellation_manager()) {
      const auto cancel = [key, weak = std::weak_ptr(meeting)] {
        // The user should see the error that caused the cancellation. TensorFlow leaves a "derived"
        // status out of its report (xla/tsl/platform/status.h).
        const auto status = tf::StatusGroup::MakeDerived(absl::CancelledError("The step ended."));
        if (const auto open = weak.lock()) fail(key, *open, status);
      };
      own.token = manager->get_cancellation_token();
      if (!manager->RegisterCallback(own.token, cancel)) cancel();
    }
    void* stream = c->op_device_context()->stream()->platform_specific_handle().stream;
    const char* error = meeting->message->send(rank_, rows, stream, delay_ms_);
    if (error) fail(key, *meeting, failure(error));

    std::unique_lock<std::mutex> lock(mutex);
    if (!meeting->status.ok()) return lock.unlock(), own.end(meeting->status);
    meeting->arrivals.push_back(std::move(own));
    if (int(meeting->arrivals.size()) < size_) return;
    meetings.erase(key);
    lock.unlock();

    const absl::Status status = failure(meeting->message->deliver());
    // The next message may open as soon as one op has ended. This one hands its table back first,
    // so that the next finds it in the pool, and the pool does not grow.
    meeting->message.reset();
    for (const Arrival& arrival : std::exchange(meeting->arrivals, {})) arrival.end(status);
  }

 private:
  // A rank that came twice would overwrite its own row, and be counted in place of another.
  absl::Status join(const Key& key, std::shared_ptr<Meeting>& joined) const {
    const std::lock_guard<std::mutex> lock(mutex);
    std::shared_ptr<Meeting>& meeting = meetings[key];
    if (!meeting) {
      meeting = std::make_shared<Meeting>();
      meeting->message.reset(syncnorm_open_gpu_message(group_.c_str(), size_));
    }
    joined = meeting;
    return failure(meeting->ranks.insert(rank_).second ? nullptr : "a GPU sent one message twice");
  }

  absl::Status allocate(tf::OpKernelContext* c, ExchangeRows& rows, tf::Tensor& table) const {
    const tf::Tensor& message = c->input(0);
    rows.size = size_, rows.is_double = message.dtype() == tf::DT_DOUBLE;
    rows.count = message.NumElements(), rows.message = message.data();

    tf::core::RefCountPtr<tf::Var> fresh;
    TF_RETURN_IF_ERROR(tf::LookupResource(c, c->input(1).flat<tf::ResourceHandle>()(0), &fresh));
    const bool flag = fresh->tensor()->dtype() == tf::DT_BOOL && fresh->tensor()->NumElements();
    TF_RETURN_IF_ERROR(failure(flag ? nullptr : "`fresh` must hold a bool"));
    rows.fresh = static_cast<bool*>(fresh->tensor()->data());

    tf::Tensor* total;
    TF_RETURN_IF_ERROR(c->allocate_output(0, message.shape(), &total));
    const tf::TensorShape bytes({int64_t(size_ * rows.row_bytes())});
    TF_RETURN_IF_ERROR(c->allocate_temp(tf::DT_INT8, bytes, &table));
    rows.total = total->data(), rows.table = static_cast<char*>(table.data());
    return absl::OkStatus();
  }

  std::string group_;
  size_t key_;
  int rank_, size_, delay_ms_;
};

REGISTER_OP("SyncNormGpuExchange")
    .Attr("T: {float, double}")
    .Attr("group: string")
    .Attr("key: string")
    .Attr("rank: int >= 0")
    .Attr("size: int >= 1")
    .Attr("delay_ms: int >= 0 = 0")
    .Input("message: T")
    .Input("fresh: resource")
    .Output("total: T")
    .SetIsStateful()
    .SetShapeFn([](tf::shape_inference::InferenceContext* c) {
      c->set_output(0, c->input(0));
      return absl::OkStatus();
    });
REGISTER_KERNEL_BUILDER(Name("SyncNormGpuExchange").Device(tf::DEVICE_GPU).HostMemory("fresh"),
                        Kernel);

}  // namespace syncnorm::gpu_exchange
