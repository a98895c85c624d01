"""What we read from the threads of a strategy's replicas still means what we take it to."""

import threading

import pytest
import tensorflow as tf

from tf_syncnorm.backends import private_threads


def test_a_replica_knows_its_own_graph_and_hears_of_its_end(mirrored):
    events = []

    def replica():
        private_threads.on_return(lambda: events.append(tf.distribute.in_cross_replica_context()))
        inner = tf.function(lambda: events.append(private_threads.can_meet()))
        events.append(private_threads.can_meet())
        inner.get_concrete_function()

    tf.function(lambda: mirrored(2).run(replica), autograph=False).get_concrete_function()
    assert events == [True, False, False] * 2 and not private_threads.can_meet()


def test_a_replica_whose_end_could_not_be_heard_of_raises(mirrored):
    def replica():
        attributes = vars(threading.current_thread())
        attributes["finished"] = attributes.pop("done")
        private_threads.on_return(print)

    with pytest.raises(ImportError, match="_MirroredReplicaThread.done"):
        mirrored(2).run(replica)


def test_a_replica_that_is_left_waiting_knows_it(mirrored):
    answers = []

    def replica():
        context = tf.distribute.get_replica_context()
        try:
            if tf.get_static_value(context.replica_id_in_sync_group) == 0:
                context.merge_call(lambda _: None)
        except Exception as error:
            answers.append(private_threads.left_waiting(error))
            raise

    with pytest.raises(RuntimeError):
        mirrored(2).run(replica)
    assert answers == [True]
