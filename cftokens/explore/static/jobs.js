// The job that this tab is waiting for: a generation, or Explain.

import * as api from "./api.js";
import { $, element, say } from "./dom.js";

let job = null;
let isCancelled = false;

export const isBusy = () => document.body.classList.contains("busy");

function setBusy(busy) {
  document.body.classList.toggle("busy", busy);
  $("#fields").disabled = busy;
  $("#branches").inert = busy;
  $("#cancel").hidden = !busy;
}

// `original` is the element that holds the parent's text, if there is a parent.
export function showLiveView(original) {
  const text = original?.cloneNode(true);
  text?.querySelectorAll("summary").forEach((label) => label.remove());
  $("#original").hidden = !original;
  $("#original .line").textContent = text?.textContent;
  $("#arriving").classList.toggle("second", Boolean(original));
  $("#arriving .role").textContent = original ? "Counterfactual" : "Factual";
  $("#arriving .line").textContent = "";
  $("#live").hidden = false;
}

// New text is followed for as long as the reader has not scrolled away from its end.
function append({ text, part }) {
  const line = $("#arriving .line");
  const follows = !line.hasChildNodes() || line.lastChild.getBoundingClientRect().bottom <= innerHeight + 40;
  line.append(element("span", { className: part ? "thinking" : "" }, text));
  if (follows) line.lastChild.scrollIntoView({ block: "nearest" });
}

async function follow(events, doing) {
  for await (const event of events) {
    job = event.job ?? job;
    if (event.job && isCancelled) await cancel();
    if (event.type === "waiting") say("Waiting for another generation to finish…");
    if (event.type === "started") say("Preparing the model…");
    if (event.type === "text" && $("#status").textContent.startsWith("Preparing")) say(doing);
    if (event.type === "text" && event.text) append(event);
    if (event.type === "done") return event;
    if (event.type === "cancelled") return null;
    if (event.type === "error") {
      say("Nothing was stored.");
      throw new Error(event.message);
    }
  }
}

// Shows a job as it goes. `finish` takes its last event, or null if it was cancelled before it had anything.
export async function run(path, order, doing, finish) {
  $("#error").hidden = true;
  isCancelled = false;
  setBusy(true);
  say("Starting…");
  // Cancel is the next tab stop. If it had the focus itself, a second press of Enter would cancel the job.
  $("#status").focus();
  let done = null;
  try {
    done = await follow(api.job(path, order), doing);
    await finish(done);
    if (done?.warnings) say(`Warning: ${done.warnings.join(" ")}`);
  } catch (error) {
    if (done) say("The result was stored.");
    else if ($("#status").textContent !== "Nothing was stored.") say("");
    throw error;
  } finally {
    job = null;
    setBusy(false);
    $("#live").hidden = true;
  }
}

// It may be asked for before the server has named the job.
export async function cancel() {
  if (!isBusy()) return;
  isCancelled = true;
  say("Cancelling…");
  if (job) await api.cancel(job);
}
