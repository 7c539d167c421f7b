// Progress, the honest accuracy, training, and trying a new photo.

import { call } from "./api.js";
import { $, bar, chance, counted, h, icon, number, onChange, percent, put, svg, toast } from "./dom.js";

const range = ({ low, high }) => `${Math.round(100 * low)}–${percent(high)}`;

export function showProgress({ counts, accuracy, plateau, spotChecks, training }) {
  const { photos, finished, coarse } = counts;
  onChange($("#progress"), [counts, accuracy, plateau, spotChecks], () => [
    h("p", {}, h("b", {}, `${number(finished)} of ${number(photos)} done`), coarse && h("span.muted", {}, `${number(coarse)} coarse`)),
    bar(finished / photos, coarse / photos),
    accuracy
      ? h("p", {}, `Proposals ${percent(accuracy.value)} right`, h("span.muted", {}, range(accuracy)))
      : spotChecks.possible && h("p.muted", {}, "Accuracy needs more spot checks"),
    plateau && h("p.note", {}, "More labels have stopped helping"),
  ]);
  const running = training.state === "running";
  onChange($("#model-button"), training.state, () =>
    running ? [h("span.spinner"), "Training"] : training.state === "done" ? "Your model" : "Train a model",
  );
}

export function showModel(status) {
  const { accuracy, curve, plateau, spotChecks, training } = status;
  onChange($("#accuracy"), [curve, accuracy, plateau, spotChecks], () =>
    accuracy
      ? [
          h("p.figure", {}, percent(accuracy.value), h("small", {}, `95% interval ${range(accuracy)}`)),
          h("p.muted", {}, `On ${counted(accuracy.checks, "spot check")}: random photos that nothing is learned from.`),
          curve.length > 1 && chart(curve),
          h("p.note", {}, plateau
            ? "More labels have stopped helping. Train a model, or confirm the rest."
            : "More labels are still likely to help."),
        ]
      : [
          h("p.figure", {}, "–"),
          h("p.muted", {}, spotChecks.possible
            ? `Accuracy is measured on random photos that nothing is learned from. It needs ${spotChecks.needed}, and you have answered ${spotChecks.answered}.`
            : "There are too few photos to keep a random sample apart."),
        ],
  );
  onChange($("#training"), training, () => describeTraining(training));
  $("#try").hidden = !training.folder;
  onChange($("#verdict"), training.folder, () => h("p.muted", {}, "The saved model answers as deep in the tree as it can be sure."));
}

/** Accuracy, with its interval, by the number of labels learned from. */
function chart(curve) {
  const x = (point) => 36 + (330 * point.labels) / curve.at(-1).labels;
  const y = (share) => 110 - 104 * share;
  const along = (field, points = curve) => points.map((point) => `${x(point)},${y(point[field])}`).join(" ");
  return svg(
    "svg",
    { class: "curve", viewBox: "0 0 380 130", role: "img", "aria-label": "Accuracy by number of labels" },
    [0, 0.5, 1].map((share) => [
      svg("line", { x1: 36, x2: 366, y1: y(share), y2: y(share) }),
      svg("text", { x: 30, y: y(share) + 4, "text-anchor": "end" }, percent(share)),
    ]),
    svg("polygon", { points: `${along("high")} ${along("low", curve.toReversed())}` }),
    svg("polyline", { points: along("value") }),
    curve.map((point, index) => {
      const last = index === curve.length - 1;
      return [
        svg("circle", { cx: x(point), cy: y(point.value), r: 3 }),
        svg("text", { x: x(point), y: 126, "text-anchor": last ? "end" : "middle" }, last ? counted(point.labels, "label") : number(point.labels)),
      ];
    }),
  );
}

function describeTraining({ state, task, share, error, folder }) {
  if (state === "running") return [h("p", {}, `${task}…`), bar(share), h("p.muted", {}, "You can go on labelling meanwhile.")];
  const start = () => call("train", {}).catch((failure) => toast(failure.message, true));
  const download = (name, text) => h("a.button", { href: `download/${name}`, download: "" }, icon("download"), text);
  return [
    error && h("p.note.bad", {}, error),
    folder
      ? h("p.note", {}, "Saved in ", h("b", {}, folder), ", with its answer for every photo.")
      : h("p.muted", {}, "Train on the labels so far. The model goes into a run folder, for hrn predict and hrn export. Then you can download its answers, and try it here on a new photo."),
    h("div.buttons", {}, h(folder ? "button" : "button.primary", { onclick: start }, folder ? "Train again" : "Train")),
    folder && h("div.buttons", {}, download("labels", "Labels"), download("answers", "Answers"), download("model", "Model")),
  ];
}

export async function tryPhoto(file) {
  const [drop, verdict] = [$("#drop"), $("#verdict")];
  const preview = h("img", { src: URL.createObjectURL(file), alt: "", onerror: () => preview.remove() });
  preview.onload = () => URL.revokeObjectURL(preview.src);
  drop.querySelector("img")?.remove();
  drop.append(preview);
  put(verdict, h("span.spinner"));
  try {
    const { answer, levels } = await call("try", file);
    put(
      verdict,
      h("h2", {}, answer || "No answer"),
      !answer && h("p.muted", {}, "The model is not sure enough, even at the top of the tree."),
      levels.map(({ level, name, probability }) =>
        h("div.chance", {}, h("span.muted", {}, level), h("span.clip", {}, name), h("span.muted", {}, chance(probability)), bar(probability)),
      ),
    );
  } catch (error) {
    put(verdict, h("p.note.bad", {}, error.message));
  }
}
