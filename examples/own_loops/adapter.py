import team

import automc


class Ours(automc.Task):
    metric = "token accuracy"
    train = staticmethod(team.train_one_epoch)
    evaluate = staticmethod(team.accuracy)

    def unpack(self, batch: dict) -> tuple:
        return batch["tokens"], batch["tags"]
