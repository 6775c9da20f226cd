import attrs

from openllm.server.budget import Budget
from openllm.server.limits import MAX_BODY_BYTES, MAX_HELD_BYTES, MAX_HELD_IMAGE_BYTES


@attrs.define(eq=False)
class Upload:
    size: int
    is_whole: bool = True


def refused(budget, upload):
    return [each for each, _ in budget.hold(upload)]


def test_photos_and_texts_do_not_keep_each_other_out():
    budget, photos = Budget(), Upload(MAX_BODY_BYTES)
    assert not refused(budget, photos)
    photos.size = MAX_HELD_IMAGE_BYTES
    assert not refused(budget, photos)
    assert not any(refused(budget, Upload(MAX_BODY_BYTES)) for _ in range(MAX_HELD_BYTES // MAX_BODY_BYTES))
    for late in (Upload(1), Upload(MAX_BODY_BYTES + 1)):
        assert refused(budget, late) == [late]
    budget.release(photos)
    assert not refused(budget, Upload(MAX_HELD_IMAGE_BYTES))


def test_without_images_there_is_no_more_room():
    assert refused(Budget(takes_images=False), Upload(MAX_HELD_BYTES + 1))
