"""What do the five masks, the masking probability p and the number of heads K change?"""

from experiments.study import Row, Study, variants_on_tasks

VARIANTS: dict[str, Row] = {
    **{name: {"mask": name} for name in ("ones", "double-or-nothing", "poisson", "exponential")},
    **{f"bernoulli {p}": {"mask": "bernoulli", "mask_prob": p} for p in (0.25, 0.5, 0.75)},
    **{f"ones, K = {k}": {"mask": "ones", "num_heads": k} for k in (1, 3, 30)},
}


def main() -> None:
    """Vary one thing at a time around 10 heads."""
    study = Study("masks", __doc__)
    variants = {name: {"num_heads": 10} | settings for name, settings in VARIANTS.items()}
    study.finish(*variants_on_tasks(study, variants, ["Chain-30", "DeepSea-12"]))


if __name__ == "__main__":
    main()
