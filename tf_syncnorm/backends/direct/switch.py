"""The environment variable that turns the direct exchange off."""

from tf_syncnorm.core import choice

SWITCH = "TF_SYNCNORM_DIRECT"


def switched_on() -> bool:
    return choice.read_switch(SWITCH, "the direct exchange")
