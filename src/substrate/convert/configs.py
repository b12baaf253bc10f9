"""From config.json to one of transformers' configs. Only the model's own settings get through.

Others can make transformers fetch a backbone or a kernel, import a quantiser or timm, or read a file.
"""

import dataclasses
from typing import Any

import transformers

_SHARED = {"id2label", "num_labels", "out_features", "out_indices", "model_type"}
_BY_NAME = {"backbone", "backbone_kwargs", "use_timm_backbone", "use_pretrained_backbone"}
_OWN_BACKBONE = "its backbone must be one of transformers' own, described in backbone_config"


def config_class_of(settings: dict[str, Any]) -> Any:
    if (model_type := str(settings.get("model_type"))).startswith("timm"):
        raise ValueError(f"{model_type:.100} is timm's; {_OWN_BACKBONE}")
    if model_type not in transformers.CONFIG_MAPPING:
        raise ValueError(f"transformers has no model_type {model_type!r:.100}, and a repository's code is never run")
    return transformers.CONFIG_MAPPING[model_type]


def make_config(config_class: Any, settings: dict[str, Any]) -> Any:
    config = config_class(**_own(config_class, settings))
    if (backbone := getattr(config, "backbone_config", None)) and backbone.model_type.startswith("timm"):
        raise ValueError(_OWN_BACKBONE)
    return config


def _own(config_class: Any, settings: dict[str, Any]) -> dict[str, Any]:
    if settings.get("quantization_config"):
        raise ValueError("it has a quantization_config, and only floats are converted")
    if settings.get("backbone") and not settings.get("backbone_config"):
        raise ValueError(f"it names the backbone {settings['backbone']!r:.100}; {_OWN_BACKBONE}")
    fields, general = ({x.name for x in dataclasses.fields(of)} for of in (config_class, transformers.PreTrainedConfig))
    names = (fields - general - _BY_NAME) | _SHARED | config_class.attribute_map.keys()
    own = {name: value for name, value in settings.items() if name in names}
    for name, inner_class in config_class.sub_configs.items():
        if isinstance(inner := own.get(name), dict):
            is_any = inner_class is transformers.AutoConfig or name == "backbone_config"
            own[name] = _own(config_class_of(inner) if is_any else inner_class, inner)
    return own
