"""Video files, and transformers as the judge of what a model makes of them."""

import base64
import io
import os
import sys
from contextlib import contextmanager
from fractions import Fraction
from importlib import import_module
from itertools import accumulate
from unittest.mock import MagicMock

import av
import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil
from transformers.video_utils import VideoMetadata

from tests.vision import Reference, picture

_CLASSES = {"qwen2_5_vl": ("Qwen2_5_VL", "qwen2_vl", "Qwen2VL"), "qwen3_vl": ("Qwen3VL", "qwen3_vl", "Qwen3VL")}


@contextmanager
def _keeping_priority():
    """Under root, SVT-AV1 makes its caller a real-time thread, whose children would then starve each other."""
    policy, priority = os.sched_getscheduler(0), os.sched_getparam(0)
    try:
        yield
    finally:
        os.sched_setscheduler(0, policy, priority)


def video_file(
    frames=12, size=(96, 64), fps=4, format_="mp4", codec="libx264", *, milliseconds=None, turn=0, audio=False,
    pixels="yuv420p", still=False, mirror=False, **options,
):  # fmt: skip
    """Frame i is `picture(*size, i)` unless `still`, and starts at any `milliseconds[i]`. `options` are the muxer's."""
    with _keeping_priority(), av.open(file := io.BytesIO(), "w", format_, options=options) as container:
        sound = container.add_stream("libopus", 48000, layout="mono") if audio else None
        stream = container.add_stream(codec, fps, width=size[0], height=size[1], pix_fmt=pixels)
        stream.codec_context.thread_count = 1
        if milliseconds:
            stream.codec_context.time_base = Fraction(1, 1000)
        if turn or mirror:
            stream.set_display_rotation(turn, hflip=mirror)
        for index in range(frames):
            frame = av.VideoFrame.from_image(picture(*size, 0 if still else index))
            frame.pts = milliseconds[index] if milliseconds else index
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
        if sound:  # It outlasts the pictures.
            silence = av.AudioFrame.from_ndarray(
                np.zeros((1, int(48000 * (frames / fps + 2))), np.int16), layout="mono"
            )
            silence.sample_rate, silence.pts = 48000, 0
            container.mux([*sound.encode(silence), *sound.encode()])
    return file.getvalue()


def damaged(file):
    """With a hole in the middle."""
    return file[: len(file) // 2] + bytes(2000) + file[len(file) // 2 + 2000 :]


def clip(file):
    return {"type": "video_url", "video_url": {"url": f"data:video/mp4;base64,{base64.b64encode(file).decode()}"}}


def processor_of(folder, **settings):
    """transformers' whole processor. Pillow and torch stand in where it resizes and normalises by torchvision."""
    family = AutoConfig.from_pretrained(folder).model_type.replace("qwen3_5_moe", "qwen3_vl")
    whole, module, videos = _CLASSES[family]

    class Pixels(import_module("transformers.image_processing_backends").TorchvisionBackend):
        def resize(self, image, size, resample):
            if image.is_meta:
                return size.height, size.width
            frames = [Image.fromarray(frame) for frame in image[0].permute(0, 2, 3, 1).numpy()]
            resized = np.stack([frame.resize((size.width, size.height), resample) for frame in frames])
            return torch.from_numpy(resized).permute(0, 3, 1, 2)[None].contiguous()

        def normalize(self, image, mean, std, inplace):
            return (image - torch.as_tensor(mean)[:, None, None]) / torch.as_tensor(std)[:, None, None]

    import_module("transformers.video_processing_utils")
    with pytest.MonkeyPatch.context() as patch:  # Qwen2's imports it only for annotations.
        for name in accumulate(["torchvision", ".transforms", ".v2", ".functional"]):
            patch.setitem(sys.modules, name, MagicMock())
        video_module = import_module(f"transformers.models.{module}.video_processing_{module}")
    whole_module = import_module(f"transformers.models.{family}.processing_{family}")

    class Videos(getattr(video_module, f"{videos}VideoProcessor"), Pixels):
        pass

    class Processor(getattr(whole_module, f"{whole}Processor")):
        def check_argument_for_proper_class(self, name, argument):
            return type(argument)

    images, tokenizer = Qwen2VLImageProcessorPil.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    return Processor(images, tokenizer, Videos.from_pretrained(folder, **settings), tokenizer.chat_template)


class VideoReference(Reference):
    """Takes pictures and videos, which it samples as `options` say."""

    def __init__(self, folder):
        self.model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).eval()
        self._is_qwen, self.processor, self.options = True, processor_of(folder), {}

    def inputs(self, messages):
        files, shown = {"image_url": [], "video_url": []}, []
        for message in messages:
            shown.append(message | {"content": []})
            for part in message["content"]:
                if (kind := part["type"]) in files:
                    files[kind].append(io.BytesIO(base64.b64decode(part[kind]["url"].partition(",")[2])))
                shown[-1]["content"].append({"type": kind.removesuffix("_url")} if kind in files else part)
        videos, metadata = zip(*map(_decode, files["video_url"]), strict=True)
        inputs = self.processor(
            text=self.processor.tokenizer.apply_chat_template(shown, tokenize=False, add_generation_prompt=True),
            images=list(map(Image.open, files["image_url"])) or None,
            videos=list(videos),
            video_metadata=list(metadata),
            do_sample_frames=True,
            do_convert_rgb=False,
            return_tensors="pt",
            **{"fps": None if "num_frames" in self.options else 2} | self.options,
        )
        return {name: value for name, value in inputs.items() if name != "video_metadata"}


def _decode(file):
    with av.open(file) as container:
        fps = float(container.streams.video[0].average_rate)
        frames = [
            np.rot90(frame.to_ndarray(format="rgb24"), frame.rotation // 90) for frame in container.decode(video=0)
        ]
    return np.stack(frames), VideoMetadata(len(frames), fps)
