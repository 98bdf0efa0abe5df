"""A cached description is reused only for the pixels that it describes."""

import numpy as np
import pydicom

from chartfuse.agents.images import VisionModelClient
from chartfuse.engines.registry import find_chat_model
from chartfuse.readers import images

CHAT = [{"role": "user", "content": "Findings?"}]


def test_a_description_is_not_reused_after_the_rendering_changes(
    server, create_client, tmp_path, monkeypatch
):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = pydicom.uid.ComputedRadiographyImageStorage
    dataset.set_pixel_data(np.eye(8, dtype=np.uint8), "MONOCHROME2", 8)
    dataset.save_as(path := tmp_path / "xray.dcm", enforce_file_format=True)
    run_context = create_client().run_context

    def describe_with_reply(reply):
        server.respond = lambda _, body: server.build_completion(body, reply, max_prompt_tokens=300)
        model = VisionModelClient(run_context, find_chat_model(run_context.model_pool, "vision"))
        return model.describe_images("image", [CHAT], [path], 9)[0].text

    assert describe_with_reply("Normal.") == describe_with_reply("Effusion.") == "Normal."
    monkeypatch.setattr(images, "_DICOM_RENDERING_VERSION", -1)
    assert describe_with_reply("Effusion.") == "Effusion."
