"""/v1/vision/detect, /v1/vision/segment and /v1/vision/depth"""

from typing import Annotated, Any

from aiohttp import web
from msgspec import Meta, Struct

from substrate.api.calls import CallParameters, Refused, check_supported, encode_reply
from substrate.api.http.bodies import read_call
from substrate.api.http.context import GATE
from substrate.api.http.replies import encode_json, json_response, send_parts
from substrate.api.images import CameraName, RawImage, image_of
from substrate.core.errors import RequestError
from substrate.core.requests import Usage
from substrate.core.vision import Click, DepthMap, DepthRequest, Detection, DetectRequest, Mask, SegmentRequest
from substrate.frontend.call import Call

MAX_OBJECTS = 256
MAX_POINTS = 64  # of one object

Coordinate = Annotated[float, Meta(ge=-1e9, le=1e9)]


class ImageParameters(CallParameters, kw_only=True):
    image: str | RawImage
    camera: CameraName | None = None


class DetectParameters(ImageParameters, kw_only=True):
    threshold: Annotated[float, Meta(ge=0, le=1)] | None = None
    # Other detectors' names for the threshold, and their ways to choose among objects.
    confidence: Refused = None
    conf: Refused = None
    score_threshold: Refused = None
    classes: Refused = None
    candidate_labels: Refused = None
    top_k: Refused = None
    max_det: Refused = None
    iou: Refused = None

    def to_request(self) -> DetectRequest:
        _refuse_slips(self, dict.fromkeys(("confidence", "conf", "score_threshold"), "give threshold"))
        check_supported(self, dict.fromkeys(("classes", "candidate_labels", "top_k", "max_det", "iou"), ()))
        threshold = 0.5 if self.threshold is None else self.threshold
        return DetectRequest(self.model, image_of(self.image), threshold, camera=self.camera or None)


class SegmentParameters(ImageParameters, kw_only=True):
    points: Annotated[list[list[Coordinate | list[Coordinate]]], Meta(max_length=MAX_OBJECTS)] | None = None
    boxes: (
        Annotated[list[tuple[Coordinate, Coordinate, Coordinate, Coordinate]], Meta(max_length=MAX_OBJECTS)] | None
    ) = None
    points_per_side: Annotated[int, Meta(ge=1, le=32)] | None = None
    # Other servers' names for what is a point's third number here. Ignored, they would turn a mask inside out.
    labels: Refused = None
    point_labels: Refused = None
    input_labels: Refused = None
    # Slips, and other libraries' names for prompts, which would all get the whole scene.
    box: Refused = None
    bboxes: Refused = None
    input_boxes: Refused = None
    point: Refused = None
    point_coords: Refused = None
    input_points: Refused = None
    # Their other prompts, and their ways to choose among masks.
    text: Refused = None
    prompt: Refused = None
    mask_input: Refused = None
    multimask_output: Refused = None
    threshold: Refused = None
    pred_iou_thresh: Refused = None
    stability_score_thresh: Refused = None

    def to_request(self) -> SegmentRequest:
        if any(each is not None for each in (self.labels, self.point_labels, self.input_labels)):
            message = "give a point that lies outside the object as [x, y, 0], and no list of labels"
            raise RequestError(message, code="unsupported_parameter", param="labels")
        _refuse_slips(self, dict.fromkeys(("box", "bboxes", "input_boxes"), "give a list of boxes"))
        _refuse_slips(self, dict.fromkeys(("point", "point_coords", "input_points"), "give a list of points"))
        others = "text", "prompt", "mask_input", "threshold", "pred_iou_thresh", "stability_score_thresh"
        check_supported(self, dict.fromkeys(others, ()) | {"multimask_output": (False,)})
        if self.points and self.boxes:
            raise RequestError("give points or boxes, not both", param="points")
        whole_scene = self.points is None and self.boxes is None  # an empty list asks for no mask
        if self.points_per_side and not whole_scene:
            raise RequestError("points_per_side is for a whole scene, without points or boxes", param="points_per_side")
        points: list[Any] = self.points or []
        objects = points if all(each and isinstance(each[0], list) for each in points) else [points]
        if max(map(len, objects), default=0) > MAX_POINTS:
            raise RequestError(f"one object takes up to {MAX_POINTS} points", param="points")
        clicks = tuple(tuple(map(_click, each)) for each in objects)
        grid = (self.points_per_side or 16) if whole_scene else 0
        boxes = tuple(self.boxes or ())
        return SegmentRequest(self.model, image_of(self.image), clicks, boxes, grid, camera=self.camera or None)


class DepthParameters(ImageParameters, kw_only=True):
    # Other servers' ways to size, scale or colour the map.
    size: Refused = None
    input_size: Refused = None
    target_size: Refused = None
    normalize: Refused = None
    invert: Refused = None
    colormap: Refused = None
    encoding_format: Refused = None

    def to_request(self) -> DepthRequest:
        others = dict.fromkeys(("size", "input_size", "target_size", "colormap"), ())
        check_supported(self, others | {"normalize": (False,), "invert": (False,), "encoding_format": ("base64",)})
        return DepthRequest(self.model, image_of(self.image), camera=self.camera or None)


class DetectReply(Struct):
    model: str
    objects: list[Detection]
    usage: Usage


class SegmentReply(Struct):
    model: str
    masks: list[Mask]
    usage: Usage


class DepthReply(Struct):
    """`size` is the height and width. `depth` is little-endian float32, row by row."""

    model: str
    size: tuple[int, int]
    depth: bytes
    usage: Usage


async def detect(http: web.Request, call: Call[Any]) -> web.Response:
    body, request = await read_call(http, call, DetectParameters)
    objects = await http.app[GATE].result(call, request, call.read_budget(body.budget_ms))
    return json_response(DetectReply(body.model, objects, call.usage))


async def segment(http: web.Request, call: Call[Any]) -> web.StreamResponse:
    body, request = await read_call(http, call, SegmentParameters)
    masks = await http.app[GATE].result(call, request, call.read_budget(body.budget_ms))
    reply = SegmentReply(body.model, masks, call.usage)
    return await send_parts(http, [await encode_reply(call, weight_of(masks), encode_json, reply)])


async def depth(http: web.Request, call: Call[Any]) -> web.StreamResponse:
    body, request = await read_call(http, call, DepthParameters)
    found = await http.app[GATE].result(call, request, call.read_budget(body.budget_ms))
    reply = DepthReply(body.model, found.size, found.depth, call.usage)
    return await send_parts(http, [await encode_reply(call, weight_of(found), encode_json, reply)])


def weight_of(found: list[Mask] | DepthMap) -> float:
    """Over 1, writing it would take the event loop several milliseconds."""
    return len(found.depth) / 2**22 if isinstance(found, DepthMap) else sum(len(x.counts) for x in found) / 2**17


def _refuse_slips(body: CallParameters, advice: dict[str, str]) -> None:
    for name, words in advice.items():
        if getattr(body, name) is not None:
            raise RequestError(f"there is no field {name}; {words}", param=name)


def _click(point: object) -> Click:
    match point:
        case [float(x), float(y)] | [float(x), float(y), 1]:
            return Click(x, y)
        case [float(x), float(y), 0]:
            return Click(x, y, inside=False)
    message = "points is a list of [x, y] on one object, or a list of such lists; [x, y, 0] lies outside its object"
    raise RequestError(message, param="points")
