"""SmolVLM2, which is Idefics3 under another name. Its video is not served."""

from substrate.models.architectures import idefics3

Config, build = idefics3.Config, idefics3.build
