"""The direct exchange between the workers of `MultiWorkerMirroredStrategy`."""

import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import tensorflow as tf

from tf_syncnorm.backends import private_ordering
from tf_syncnorm.backends.direct import links, private_cluster
from tf_syncnorm.backends.direct.links import AllReduce, Link, Place
from tf_syncnorm.backends.direct.routers import APART, Router

_links: weakref.WeakKeyDictionary[Any, dict[Place, Link]] = weakref.WeakKeyDictionary()


def router(context: tf.distribute.ReplicaContext, size: int) -> Router:
    """That of the calling replica, within its run of `size` replicas."""
    replica = int(tf.get_static_value(context.replica_id_in_sync_group))
    place = Place(replica, context.num_replicas_in_sync, size)
    if cause := (None if _on_one_host(context.strategy, place) else APART) or links.obstacle():
        return Router(place, cause)
    own = _links.setdefault(context.strategy, {})
    if place not in own:
        # Workers draw instance keys at each call of a traced function, so they must all make the
        # same calls in any case. The link can then treat a difference as an error.
        own[place] = Link(place, steps_agree=True)
    return Router(place, own[place])


def all_sum(via: Router, message: tf.Tensor, about: str, all_reduce: AllReduce) -> tf.Tensor:
    """`via.all_sum`, such that no replica of this worker holds up another."""
    link = via.usable_link
    exchanged = _exchange_at_once(link, message, about) if tf.executing_eagerly() else None
    if link is None:
        return via.among_members(all_reduce)(message)
    if exchanged:
        return link.complete(exchanged[0], exchanged[1], via.among_members(all_reduce))

    def send(message: tf.Tensor) -> tf.Tensor:
        # The op blocks until every replica has sent. A `tf.function` would run the ops of this
        # worker's replicas one after the other, so the first would wait for ever.
        with private_ordering.out_of_program_order():
            exchanged = link.exchange(message, about)
        return link.complete(*exchanged, via.among_members(all_reduce))

    return private_ordering.in_turn(send, message, chain=f"link{link.index}")


def _exchange_at_once(link: Link | None, message: tf.Tensor, about: str) -> Any:
    """Eager replicas take turns, and the op blocks. So each of them needs a thread of its own.

    A replica with no link comes to the meeting too, because the others here may have one.
    """
    context = tf.distribute.get_replica_context()
    local = len(context.strategy.extended.worker_devices)
    if local == 1:
        return link and link.exchange(message, about)
    results = []

    def exchange() -> None:
        results.append(link and link.exchange(message, about))

    def run_all(strategy: tf.distribute.Strategy, calls: Any) -> None:
        with ThreadPoolExecutor(local) as threads:
            list(threads.map(lambda call: call(), strategy.experimental_local_results(calls)))

    context.merge_call(run_all, (exchange,))
    return results[0]


def _on_one_host(strategy: tf.distribute.Strategy, place: Place) -> bool:
    """Whether the members' addresses name one host. That is no proof that they share memory.

    The links seek that proof. This hint only spares a real cluster the trial, whose ops would copy
    each message from the GPU to the host and back.
    """
    addresses, local = (
        private_cluster.worker_addresses(strategy),
        len(strategy.extended.worker_devices),
    )
    hosts = {addresses[replica // local].rpartition(":")[0] for replica in place.members}
    return len(hosts) == 1 or all(h in ("localhost", "[::1]") or h[:4] == "127." for h in hosts)
