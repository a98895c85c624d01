"""The direct exchange between the workers of `MultiWorkerMirroredStrategy`."""

import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import tensorflow as tf

from tf_syncnorm._compat import ordering
from tf_syncnorm.backends.direct import links
from tf_syncnorm.backends.direct.detours import APART, Detour
from tf_syncnorm.backends.direct.links import AllReduce, Link, Place

_links: weakref.WeakKeyDictionary[Any, dict[Place, Link]] = weakref.WeakKeyDictionary()


def detour(context: tf.distribute.ReplicaContext, size: int) -> Detour:
    """That of the calling replica, within its run of `size` replicas."""
    replica = int(tf.get_static_value(context.replica_id_in_sync_group))
    place = Place(replica, context.num_replicas_in_sync, size)
    if cause := (None if _on_one_host(context.strategy, place) else APART) or links.obstacle():
        return Detour(place, cause)
    own = _links.setdefault(context.strategy, {})
    if place not in own:
        # Each call of a function draws keys for its collectives, so the workers must make the same.
        own[place] = Link(place, steps_agree=True)
    return Detour(place, own[place])


def all_sum(way: Detour, message: tf.Tensor, about: str, all_reduce: AllReduce) -> tf.Tensor:
    """`way.all_sum`, such that no replica of this worker holds up another."""
    if not (link := way.usable_link):
        return way.all_sum(message, about, all_reduce)
    if tf.executing_eagerly():
        value, added = _exchange_at_once(link, message, about)
        return link.complete(value, added, way.among_members(all_reduce))

    def send(message: tf.Tensor) -> tf.Tensor:
        # In program order, one replica's op would wait for another's, which waits for its message.
        with ordering.out_of_program_order():
            exchanged = link.exchange(message, about)
        return link.complete(*exchanged, way.among_members(all_reduce))

    return ordering.in_turn(send, message, lane=f"link{link.index}")


def _exchange_at_once(link: Link, message: tf.Tensor, about: str) -> Any:
    """Eager replicas take turns, and the op blocks. So each of them needs a thread of its own."""
    context = tf.distribute.get_replica_context()
    local = len(context.strategy.extended.worker_devices)
    if local == 1:
        return link.exchange(message, about)

    def run_all(strategy: tf.distribute.Strategy, calls: Any) -> dict[int, Any]:
        with ThreadPoolExecutor(local) as threads:
            started = [threads.submit(call) for call in strategy.experimental_local_results(calls)]
        return dict(enumerate(own.result() for own in started))

    results = context.merge_call(run_all, (lambda: link.exchange(message, about),))
    return results[link.place.replica % local]


def _on_one_host(strategy: tf.distribute.Strategy, place: Place) -> bool:
    """Only a hint, which spares a cluster's GPUs the copies to the host. The links seek proof."""
    jobs = strategy.cluster_resolver.cluster_spec().as_dict()
    addresses = [address for kind in ("chief", "worker") for address in jobs.get(kind, ())]
    local = len(strategy.extended.worker_devices)
    hosts = {addresses[replica // local].rpartition(":")[0] for replica in place.members}
    return len(hosts) == 1 or all(h in ("localhost", "[::1]") or h[:4] == "127." for h in hosts)
