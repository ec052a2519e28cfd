"""Soft distillation from another run or a pretrained timm model."""

import torch
from torch import Tensor
from torch.nn import functional as F

from graphattn.errors import InputError
from graphattn.vision.data.dataset import listed
from graphattn.vision.images.colour import LUMA
from graphattn.vision.images.preprocessing import REMEDY, Preprocessing
from graphattn.vision.models import baseline
from graphattn.vision.models.classifier import ImageClassifier
from graphattn.vision.models.foreign import fetching
from graphattn.vision.models.store import load_classifier
from graphattn.vision.training.settings.config import Distill


class Teacher:
    """Sees the student's augmented images, at its own size, channels and normalisation."""

    def __init__(self, settings: Distill, student: ImageClassifier, device: torch.device) -> None:
        self.settings, self.student_view = settings, student.preprocessing
        name = settings.teacher
        is_timm = name.startswith(baseline.PREFIX)
        teacher = _from_timm(name, student.classes) if is_timm else load_classifier(name)
        outputs = {label: output for output, label in enumerate(teacher.classes)}
        if unknown := [label for label in student.classes if label not in outputs]:
            raise InputError(f"the teacher {name} was not trained on {listed(unknown)}")
        self.outputs = torch.tensor([outputs[label] for label in student.classes], device=device)
        self.model = teacher.model.to(device).eval()
        self.view = teacher.preprocessing
        channels = {self.view.channels, self.student_view.channels}
        if len(channels) > 1 and channels != {1, 3}:
            raise InputError(
                f"the teacher {name} takes {self.view.channels} bands, unlike the data"
            )
        if (self.view.floats == "raw") != (self.student_view.floats == "raw"):
            raise InputError(
                f"of the teacher {name} and the data, only one has pixels, and the steps between "
                f"those and the other's numbers are not known; for a Dataset, give {REMEDY}"
            )

    @torch.no_grad()
    def logits(self, inputs: Tensor) -> Tensor:
        """The teacher's logits for the student's classes."""
        pixels = self.student_view.restore(inputs)
        if pixels.shape[1] > self.view.channels:
            pixels = (pixels * pixels.new_tensor(LUMA).view(3, 1, 1)).sum(1, keepdim=True)
        if pixels.shape[2:] != self.view.size:
            pixels = F.interpolate(pixels, self.view.size, mode="bilinear", antialias=True)
        logits: Tensor = self.model(self.view.standardize(pixels))  # grey broadcasts to colour
        return logits[:, self.outputs]

    def blend(self, label_loss: Tensor, logits: Tensor, inputs: Tensor) -> Tensor:
        """`(1 − α)·label_loss + α·τ²·KL(teacher ‖ student)`, as a mean over the batch."""
        alpha, tau = self.settings.alpha, self.settings.tau
        student = F.log_softmax(logits.float() / tau, dim=1)
        teacher = F.log_softmax(self.logits(inputs).float() / tau, dim=1)
        divergence = F.kl_div(student, teacher, reduction="batchmean", log_target=True)
        return (1 - alpha) * label_loss + alpha * tau**2 * divergence


def _from_timm(name: str, classes: tuple[str, ...]) -> ImageClassifier:
    """timm's models carry no class names, so their outputs are taken in the data's order."""
    timm = baseline.import_timm()
    with fetching(name):
        model = timm.create_model(name.removeprefix(baseline.PREFIX), pretrained=True)
    if model.num_classes != len(classes):
        raise InputError(
            f"the teacher {name} has {model.num_classes:,} classes and the data {len(classes):,}; "
            "train a teacher on this data and give its run folder"
        )
    view = Preprocessing(**baseline.published_steps(model.pretrained_cfg))
    return ImageClassifier(model, classes, view)
