from benchmarks.latency.__main__ import table


def test_the_table_has_a_row_for_each_case():
    case = {"low": 0.4, "high": 0.6, "dense_ms": 20.0, "flops": 0.3, "seconds": 12.0}
    results = {"resnet18/torch": {**case, "ratio": 0.5}, "vit_s/torch": {**case, "ratio": 0.56}, "resnet50/torch": case}
    text = table({"machine": "A CPU", "software": "torch", "results": results})
    assert "| ResNet-18 | torch | 20.0 ms | 0.500 | 0.400 to 0.600 | 30% | 12 s |" in text
    assert "| 0.560 | 0.400 to 0.600 | 30% |" in text
    assert text.endswith("Measuring ResNet-50 takes 12 s in torch.")
