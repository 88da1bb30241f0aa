"""Everything that a trained network says about an image. predict and the ONNX files share it."""

from typing import Any

import torch
from torch import Tensor

from common.deploy.inference import HEAT_MAP, PROBABILITIES, UNKNOWN
from pytorch_fixres_npu.modeling import networks
from pytorch_fixres_npu.modeling.confidence import Confidence
from pytorch_fixres_npu.modeling.heads import NetworkWithHeads

LOGITS = "logits"
# What the names of the ONNX nodes after the backbone contain. They come from the modules' names.
HEAD_SCOPES = ("/heads/", "/confidence/")


class _ConfidenceModule(torch.nn.Module):
    """`Confidence.predict` as a module, so that its nodes have a scope in an ONNX file."""

    def __init__(self, confidence: Confidence) -> None:
        super().__init__()
        self._confidence = confidence

    def forward(self, logits: Tensor, features: Tensor) -> tuple[Any, Any]:
        return self._confidence.predict(logits.cpu(), features.cpu())


class NetworkOutputs(torch.nn.Module):
    """From normalised images to the outputs in `names`.

    Those are the logits, then a calibrated network's probabilities and whether each image is
    unknown, and then the heat maps of a network with heads.
    """

    def __init__(self, architecture: str, network: Any, confidence: Confidence | None) -> None:
        super().__init__()
        self.architecture = architecture
        self.network = network
        self.confidence = _ConfidenceModule(confidence) if confidence else None
        self.names = [LOGITS]
        if confidence:
            self.names += [PROBABILITIES, UNKNOWN]
        if isinstance(network, NetworkWithHeads):
            self.names.append(HEAT_MAP)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        """Return a tensor for each of `names`, in that order."""
        outputs = {}
        if HEAT_MAP in self.names:
            explanation = self.network.explain(images)
            outputs[LOGITS] = explanation.logits
            outputs[HEAT_MAP] = explanation.heat_map
            features = explanation.features
        else:
            with networks.record_features(self.architecture, self.network) as get_features:
                outputs[LOGITS] = self.network(images)
                features = get_features()
        if self.confidence:
            outputs[PROBABILITIES], outputs[UNKNOWN] = self.confidence(outputs[LOGITS], features)
        return tuple(outputs[name] for name in self.names)
