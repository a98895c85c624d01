// The TensorFlow ops of the direct exchange between processes, and the functions by which Python
// makes and steers its links. ops.cc includes this file, so that TensorFlow's headers, which take
// most of the build's time, are compiled once.
#pragma once

#include "exchange_link.h"
#include "host.h"
#include "tensorflow/core/framework/cancellation.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/framework/shape_inference.h"

namespace syncnorm::exchange {
namespace {

namespace tf = tensorflow;

// An op's attribute cannot hold a pointer, so an op names its link by an index into this list. The
// list is never destroyed, because the links' threads still run while the process exits.
std::mutex links_mutex;
auto& links = *new std::vector<Link*>;
auto& abort_reason = *new std::string;

Link* find_link(size_t index) {
  std::lock_guard lock(links_mutex);
  return index < links.size() ? links[index] : nullptr;
}

// The base of both ops, which finds the link that their attribute names.
template <class Base>
class OnLink : public Base {
 public:
  explicit OnLink(tf::OpKernelConstruction* c) : Base(c) {
    int index;
    OP_REQUIRES_OK(c, c->GetAttr("link", &index));
    link_ = find_link(index);
    OP_REQUIRES(c, link_, absl::NotFoundError("tf_syncnorm: this graph is another process's."));
  }

 protected:
  static absl::Status check_header(const tf::Tensor& message) {
    if (message.NumElements() >= kHeaderSize) return absl::OkStatus();
    return absl::InvalidArgumentError("tf_syncnorm: a message lacks its header.");
  }

  Link* link_;
};

// Sends a message through the table if the replicas have agreed on that. `value` is then the total,
// and `added` is 1. Otherwise `value` is the message with this replica's offer filled in, `added`
// is 0, and the graph goes on to the job's all-reduce.
//
// `added` is an int32 because TensorFlow keeps those on the host even for a GPU's graph, whereas a
// bool would be copied to the device and back.
template <class Real>
class Exchange : public OnLink<tf::AsyncOpKernel> {
 public:
  explicit Exchange(tf::OpKernelConstruction* c) : OnLink(c) {
    OP_REQUIRES_OK(c, c->GetAttr("about", &about_));
    OP_REQUIRES_OK(c, c->GetAttr("first_replica", &first_replica_));
  }

  // TensorFlow runs a cheap op on the thread that made its input, so no other thread has to wake
  // before the message leaves. See `Kernel::IsExpensive` in ops.cc.
  bool IsExpensive() override { return false; }

  void ComputeAsync(tf::OpKernelContext* c, DoneCallback done) override {
    const tf::Tensor& input = c->input(0);
    tf::Tensor *value, *added;
    OP_REQUIRES_OK_ASYNC(c, check_header(input), done);
    OP_REQUIRES_OK_ASYNC(c, c->allocate_output(0, input.shape(), &value), done);
    OP_REQUIRES_OK_ASYNC(c, c->allocate_output(1, {}, &added), done);
    if (!(added->scalar<int32_t>()() = link_->route() == kDirect)) {
      std::memcpy(value->data(), input.data(), input.TotalBytes());
      link_->write_offer(static_cast<Real*>(value->data()) + kOfferField);
      return done();
    }
    const auto message = std::make_shared<Message>();
    message->values = static_cast<const char*>(input.data());
    message->total = static_cast<char*>(value->data());
    message->bytes = input.TotalBytes(), message->is_double = std::is_same_v<Real, double>;
    if (const Outcome outcome = link_->send(*message); outcome != kWaiting) {
      return report(c, *message, outcome), done();
    }
    // A step ends only when all of its running ops have. If another op fails, the peers may never
    // answer this one, and the error would never be reported. So a cancellation ends the wait.
    tf::CancellationManager* step = c->cancellation_manager();
    const auto token = step ? step->get_cancellation_token() : 0;
    const auto cancel = [link = link_, message] { link->cancel(*message); };
    if (step && !step->RegisterCallback(token, cancel)) cancel();
    link_->wait_in_background(*message, [=](Outcome outcome) {
      if (step) step->TryDeregisterCallback(token);
      report(c, *message, outcome), done();
    });
  }

 private:
  void report(tf::OpKernelContext* c, const Message& message, Outcome outcome) const {
    if (outcome == kAdded) return;
    const auto fail = [&](absl::StatusCode code, const std::string& what) {
      c->SetStatus(absl::Status(code, about_ + " " + what));
    };
    const std::string peer = "replica " + std::to_string(first_replica_ + message.culprit);
    using Code = absl::StatusCode;
    switch (outcome) {
      case kLengthsDiffer:
        // The replicas are at different layers. A total of zeros has no senders, and so fails the
        // check of its header, which gives the same error as on any other route.
        std::memset(message.total, 0, message.bytes);
        return;
      case kCancelled:
        return fail(Code::kCancelled, "was cancelled.");
      case kAborted: {
        std::lock_guard lock(links_mutex);
        return c->SetStatus(absl::DeadlineExceededError(abort_reason));
      }
      case kLeftBehind:
        return fail(Code::kAborted,
                    "belongs to a step that another replica has given up, most likely after an "
                    "error of its own. Restart all processes from the last checkpoint.");
      case kPeerEnded:
        return fail(Code::kUnavailable, "cannot be answered, because " + peer +
                                            " has ended. Its own output should say why.");
      case kPeerFrozen:
        return fail(Code::kDeadlineExceeded,
                    "cannot be answered: the process of " + peer +
                        " has stood still for longer than HOROVOD_GLOO_TIMEOUT_SECONDS.");
      case kPeerLate:
        return fail(Code::kDeadlineExceeded,
                    "has waited for longer than HOROVOD_STALL_SHUTDOWN_TIME_SECONDS.");
      case kBusy:
        return fail(Code::kFailedPrecondition,
                    "was sent while another was waiting. Synchronised layers must train on one "
                    "thread at a time.");
      default:
        return fail(Code::kInternal, "met a row of another turn from " + peer +
                                         ". Set TF_SYNCNORM_DIRECT=0, and please report this.");
    }
  }

  std::string about_;
  int first_replica_;
};

// Hands the link the offers that the all-reduce has added.
template <class Real>
class ReadOffers : public OnLink<tf::OpKernel> {
 public:
  using OnLink::OnLink;

  void Compute(tf::OpKernelContext* c) override {
    OP_REQUIRES_OK(c, check_header(c->input(0)));
    const Real* header = static_cast<const Real*>(c->input(0).data());
    link_->read_offers(header + kOfferField, header[0]);
  }
};

static_assert(kOfferField + kOfferSize == kHeaderSize);

REGISTER_OP("SyncNormExchange")
    .Attr("link: int")
    .Attr("about: string")
    .Attr("first_replica: int")
    .Attr("T: {float, double}")
    .Input("message: T")
    .Output("value: T")
    .Output("added: int32")
    .SetIsStateful()
    .SetShapeFn([](tf::shape_inference::InferenceContext* c) {
      c->set_output(0, c->input(0)), c->set_output(1, c->Scalar());
      return absl::OkStatus();
    });
REGISTER_OP("SyncNormReadOffers")
    .Attr("link: int")
    .Attr("T: {float, double}")
    .Input("total: T")
    .SetIsStateful()
    .SetShapeFn([](tf::shape_inference::InferenceContext*) { return absl::OkStatus(); });

// There are no kernels for a GPU: TensorFlow copies a GPU's message to the host, and the total
// back.
#define ON_CPU(name, Kernel, Real) \
  REGISTER_KERNEL_BUILDER(Name(name).Device(tf::DEVICE_CPU).TypeConstraint<Real>("T"), Kernel<Real>)
ON_CPU("SyncNormExchange", Exchange, float);
ON_CPU("SyncNormExchange", Exchange, double);
ON_CPU("SyncNormReadOffers", ReadOffers, float);
ON_CPU("SyncNormReadOffers", ReadOffers, double);

}  // namespace

EXPORT int syncnorm_link_create(int rank, int size, int job_size, bool steps_agree,
                                double frozen_limit, double late_limit) {
  std::lock_guard lock(links_mutex);
  links.push_back(new Link({rank, size, job_size, steps_agree, frozen_limit, late_limit}));
  return links.size() - 1;
}

EXPORT int syncnorm_link_route(int link) { return find_link(link)->route(); }
EXPORT int syncnorm_link_obstacle(int link) { return find_link(link)->obstacle(); }
EXPORT void syncnorm_link_begin_step(int link) { find_link(link)->begin_step(); }
EXPORT void syncnorm_link_sit_out(int link) { find_link(link)->sit_out(); }
EXPORT void syncnorm_link_leave(int link) { find_link(link)->leave(); }

EXPORT void syncnorm_link_abort(int link, const char* reason) {
  Link* found = find_link(link);
  std::lock_guard lock(links_mutex);
  abort_reason = reason, found->abort();
}

}  // namespace syncnorm::exchange
