import sys

from hrn_evaluation.benchmarks import gpu


def test_the_gpu_benchmark_rehearses_on_a_cpu(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["gpu", "--rehearse"])
    monkeypatch.setattr(gpu, "RATIOS", [0.0])
    gpu.main()
    printed = capsys.readouterr().out
    for row in ("| finetune |", "training at batch 8", "predict, 12 MP", "explain"):
        assert row in printed
