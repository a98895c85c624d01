"""Runs the calls that a report of `check` advises, as they are printed."""

import re

import tf_syncnorm as sn


def calls(text):
    return re.findall(r"`(sn\.\w+\(.*?)`", str(text))


def follow(text, model, data=None, forward=None):
    """`text` is a report, a finding or a piece of advice."""
    assert calls(text), text
    for call in calls(text):
        eval(call, {"sn": sn, "model": model, "data": data, "forward": forward})
