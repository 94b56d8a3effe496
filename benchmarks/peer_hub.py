"""A hub model in the library that it was published for, with a loss."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional


class HubNet(nn.Module):
    """`net` is the job's."""

    def __init__(self, net: dict[str, Any]) -> None:
        super().__init__()
        name, classes = net["pretrained"].removeprefix("hf://"), net.get("classes")
        self._options = {} if classes else {"use_cache": False}
        if name.startswith("timm/"):
            import timm

            self.model = timm.create_model(f"hf-hub:{name}", pretrained=True, num_classes=classes)
        elif classes:
            from transformers import AutoModelForImageClassification

            self.model = AutoModelForImageClassification.from_pretrained(
                name, num_labels=classes, ignore_mismatched_sizes=True
            )
        else:
            from transformers import AutoModelForCausalLM

            self.model = AutoModelForCausalLM.from_pretrained(name)
        self.train()

    def forward(self, data: Tensor, label: Tensor) -> Tensor:
        result = self.model(data, **self._options)
        scores = getattr(result, "logits", result)
        return functional.cross_entropy(scores.flatten(0, -2), label.flatten())
