from dataclasses import replace

from clipmill.extending import RECIPES


def without_decay():
    def build(config, built):
        method = RECIPES["caption"].build(config, built)
        return replace(method, parameter_groups=[group | {"weight_decay": 0.0} for group in method.parameter_groups])

    return replace(RECIPES["caption"], build=build)
