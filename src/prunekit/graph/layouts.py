"""The ties and freezes that wait until a whole pass is known: which axes are heads, and what goes with them."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from prunekit.graph.findings import Findings, Layout, Product
from prunekit.graph.groups import Layer
from prunekit.graph.ledger import Labels
from prunekit.surgery.tensors import named_tensors


@dataclass
class Attention:
    """The products of one module that share their heads.

    Attributes:
        channels: What may shrink in them: the heads, or else the channels within a head.
        projections: The layers that write their queries, keys or values.
    """

    product: Product
    layout: Layout
    channels: Labels
    projections: list[Layer]

    @property
    def module(self) -> str:
        return self.product.reason.module

    @property
    def heads(self) -> int:
        return 1 if self.product.heads is None else len(np.unique(self.product.heads))


def _layout(findings: Findings, product: Product) -> Layout:
    return findings.layouts.get(product.reason.module, Layout.HEADS)


def apply_layouts(findings: Findings) -> None:
    """Choose the factor that shrinks in every reshape, and enter what follows from that in the ledger."""
    ledger = findings.ledger
    root = ledger.roots()
    is_wanted = np.zeros(len(root), bool)
    for product in findings.products:
        heads = [] if product.heads is None else [product.heads]
        narrows = _layout(findings, product) is Layout.HEAD_SIZE_WITH_EMBEDDING
        shrinking, fixed = (product.features, heads) if narrows else (heads, product.features)
        for labels in shrinking:
            is_wanted[root[labels[labels > 0]]] = True
        for labels in fixed:
            ledger.freeze(labels, product.reason)
    # Heads may be divided again on their way to attention, as into the sets that share their keys.
    for table, factors, *_ in reversed(findings.factorings):
        if ledger.is_factor(table) and any(is_wanted[root[labels]].any() for labels in factors):
            is_wanted[root[table[table > 0]]] = True
    for table, factors, default, reason in findings.factorings:
        chosen = next((position for position, labels in enumerate(factors) if is_wanted[root[labels]].any()), default)
        rows = np.moveaxis(table, chosen, 0).reshape(len(factors[chosen]), -1)
        if len(fixed_ids := ledger.tie_rows(np.column_stack([factors[chosen], rows]))):
            ledger.freeze(fixed_ids, reason)
        for labels in factors[:chosen] + factors[chosen + 1 :]:
            ledger.freeze(labels, reason)


def find_attention(findings: Findings) -> list[Attention]:
    """Call it after `apply_layouts`."""
    if not findings.products:
        return []
    root = findings.ledger.roots()
    writers: dict[int, list[Layer]] = {}
    for layer in findings.layers.values():
        if layer.groups == 1:
            for written in np.unique(root[layer.outputs]).tolist():
                writers.setdefault(written, []).append(layer)
    found: dict[tuple[str, int], Attention] = {}
    mixing = {product.reason.module for product in findings.products if product.mixes_values}
    for product in findings.products:
        if product.heads is None and product.reason.module not in mixing:
            continue  # scores alone, as of two towers
        layout = _layout(findings, product)
        has_heads = product.heads is not None and layout is not Layout.HEAD_SIZE_WITH_EMBEDDING
        for channels in [product.heads] if has_heads else product.features:
            assert channels is not None
            first = int(root[channels[0]])
            layers = [layer for layer in writers.get(first, []) if first not in root[layer.inputs]]
            # With more writers than queries, keys and values, these are a residual stream's channels.
            if first and layers and (has_heads or len(layers) <= 3):
                found.setdefault((product.reason.module, first), Attention(product, layout, channels, layers))
    return list(found.values())


def tie_embeddings(findings: Findings, attentions: list[Attention], model: nn.Module) -> None:
    """For code that takes a size from its input, and so needs its heads to add up to the embedding."""
    tied = [attention for attention in attentions if attention.layout is not Layout.HEADS]
    if not tied:
        return
    ledger, root = findings.ledger, findings.ledger.roots()
    strength = _squared_weights(findings, model, root)

    def weakest_first(labels: Labels) -> Labels:
        return labels[np.lexsort((root[labels], strength[root[labels]]))]

    for attention in tied:
        width = len(attention.projections[0].inputs)
        for layer in attention.projections:
            if attention.layout is Layout.HEAD_SIZE_WITH_EMBEDDING:
                times, rest = divmod(len(layer.outputs), len(layer.inputs))
                if not layer.rank and not rest and layer.inputs.all() and layer.outputs.all():
                    ledger.tie(layer.outputs, np.tile(layer.inputs, times))
                else:
                    ledger.freeze(layer.outputs, attention.product.reason)
            elif len(layer.inputs) == width and layer.inputs.all():
                # Only the counts must agree, so the weakest head of each block goes with the weakest channels.
                heads = weakest_first(np.unique(root[attention.channels]))
                if width % len(heads) == 0 and heads.all():
                    ledger.tie(np.repeat(heads, width // len(heads)), weakest_first(layer.inputs))


def _squared_weights(findings: Findings, model: nn.Module, root: np.ndarray) -> np.ndarray:
    """By root, the squares of the layers' weights that read or write it."""
    totals, slots = np.zeros(len(root)), named_tensors(model)
    for key in dict.fromkeys(layer.weight for layer in findings.layers.values()):
        weight = slots[key].tensor.detach()
        for axis, labels in enumerate(findings.tensors.get(key, [])[:2]):
            if labels is not None and len(labels) == weight.shape[axis]:
                norms = torch.linalg.vector_norm(weight.movedim(axis, 0).reshape(len(labels), -1).float(), dim=1)
                np.add.at(totals, root[labels], norms.square().nan_to_num(0, 0).cpu().numpy())
    return totals
