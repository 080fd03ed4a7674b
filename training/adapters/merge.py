"""`tiwizi merge`: an adapter and its lineage as one plain model."""

from pathlib import Path

import torch

from tiwizi.details import MergeDetails, TuningDetails
from tiwizi.errors import TiwiziError
from tiwizi.lineage import check_merge, open_lineage, write_merged
from tiwizi.manifest import Manifest
from tiwizi.release import create_release
from tiwizi.training.adapters.recipes import MergeRecipe
from tiwizi.training.core.inputs import check_output


def merge(recipe: MergeRecipe, out: str | Path) -> Manifest:
    """Merge an adapter and its lineage into one model, and verify its logits against PEFT's.

    Args:
        recipe: The adapter and the output dtype.
        out: The release directory to write.
    """
    out = Path(out)
    check_output(out, "model", recipe.model)
    with create_release(out) as writer:
        lineage = open_lineage(recipe.model)
        if not lineage.adapters:
            raise TiwiziError(f"{recipe.model} is already a merged model: there is no adapter to merge")
        write_merged(lineage, writer.directory, getattr(torch, recipe.dtype) if recipe.dtype else None)
        distance = check_merge(lineage, writer.directory)
        adapter = lineage.opened
        chat = adapter.manifest is None or adapter.manifest.get_details(TuningDetails).stage != "adapt"
        metadata = {"library_name": "transformers", "pipeline_tag": "text-generation"}
        if lineage.hub_base:
            metadata |= {"base_model": lineage.hub_base.name, "base_model_relation": "finetune"}
        return writer.finish(
            Manifest(
                kind="model",
                card="merged",
                title=f"{adapter.manifest.title if adapter.manifest else adapter.inputs[0].name}, merged",
                language=adapter.language,
                recipe=recipe.dump_portable(),
                inputs=adapter.inputs,
                details=MergeDetails(adapter=adapter.inputs[0].name, merge_distance=distance, chat=chat),
                metadata=metadata,
            )
        )
