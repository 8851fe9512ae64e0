"""The option that says which samples belong together. The recipes that can use it inherit it."""

from clipmill.options.base import Options, option


class GroupOptions(Options):
    group_key: str | None = option(
        None,
        "Column, file extension or JSON field that names a sample's group, such as a product id. The samples of one "
        "group are positives for each other",
    )


def group_key_of(config: Options) -> str | None:
    return config.group_key if isinstance(config, GroupOptions) else None
