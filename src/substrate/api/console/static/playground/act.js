// One observation of a robot, and the chunk of actions that a policy answers it with.

import { el, fill } from "../dom.js";
import { field, listOf, numberInput, numberOf, textInput } from "../parts/fields.js";
import { outputArea } from "./bench.js";
import { dataUrl, imageInput } from "./media.js";

export function actForm(model) {
  const needsTask = model.needs_task ?? true;
  const task = textInput("task", null, { required: true, placeholder: "pick up the red cube" });
  const state = textInput("state", Array(model.state_size).fill(0).join(", "), { required: true });
  const seed = numberInput("seed", null, { step: 1, placeholder: "Random" });
  const cameras = model.cameras.map((name) => [name, imageInput({ required: true })]);
  const output = outputArea("The actions appear here. No robot is moved.");

  async function run(send) {
    fill(output);
    const words = listOf(state, /[\s,[\]]+/);
    const wrong = words.find((word) => !Number.isFinite(Number(word)));
    if (wrong) throw new Error(`the state has "${wrong}", which is no number`);
    const files = await Promise.all(cameras.map(async ([name, input]) => [name, await dataUrl(input.files[0])]));
    const images = Object.fromEntries(files);
    const json = { model: model.id, task: task.value, state: words.map(Number), images, seed: numberOf(seed) };
    const { actions } = await (await send("/v1/act", { json })).json();
    const row = (tag, first, rest) => el("tr", el("th", first), rest.map((each) => el(`${tag}.number`, each)));
    fill(output, el("div.scrolls.tall", { tabindex: 0 }, el("table", { "aria-label": "Actions" },
      el("thead", row("th", "Step", actions[0].map((_, index) => `Axis ${index + 1}`))),
      el("tbody", actions.map((action, step) => row("td", step + 1, action.map((value) => value.toFixed(3))))))));
  }

  const fields = [
    needsTask ? field("Task", task) : [],
    field("State", state, `${model.state_size} numbers, in the robot's units.`),
    cameras.map(([name, input]) => field(`Camera ${name.replace("observation.images.", "")}`, input)),
    field("Seed", seed),
  ];
  return { fields, output, verb: "Get actions", run };
}
