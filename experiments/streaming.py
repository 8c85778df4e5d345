"""Peak memory and training throughput of ResNet-20 on CIFAR-10, repeated until it is 0.5 and 2 GB once decoded."""

import json

from cifar import parser_for, run, trials_of


def main() -> None:
    args = parser_for(__doc__).parse_args()
    for copies, memory in ((5, "200MB"), (5, "2GB"), (22, "200MB")):
        (shards := args.out / f"shards{copies}").mkdir(parents=True, exist_ok=True)
        for at, shard in enumerate(sorted(args.folder.resolve().glob("data/cifar10/train-*.parquet")) * copies):
            (shards / f"{at}.parquet").unlink(missing_ok=True)
            (shards / f"{at}.parquet").symlink_to(shard)
        settings = [f"data.train={shards}/*.parquet", f"data.memory={memory}", "data.test=null", "train.stop.steps=80"]
        out = args.out / f"streaming{copies}-{memory}"
        summary = run(args.folder, "apply", "resnet20_latency", ["--prune", "0.25", *settings], out)
        found = {"decoded GB": copies * 30_000 * 3072 / 1e9, "data.memory": memory, **summary["usage"]}
        print(json.dumps(found | {"examples a second for each core": trials_of(out)[0]["throughput"]}), flush=True)


if __name__ == "__main__":
    main()
