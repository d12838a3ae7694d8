// The page. The selected branch is in the address, so every tab has its own and Back walks the history.

import * as api from "./api.js";
import { $, reporting, say } from "./dom.js";
import { recall, remember } from "./drafts.js";
import { forgetDraft, offer, order, showForm } from "./form.js";
import * as jobs from "./jobs.js";
import { chooseEdit, unfinishedEdit } from "./rivals.js";
import { browse } from "./traces.js";
import { drawTree } from "./tree.js";

const selected = () => location.hash.slice(1);
const questionKey = () => `question ${shown.at(-1)}`;

let shown = []; // the branches in view, left to right
let hasMovedOn = false; // since the job began

function display(branch) {
  shown = branch?.shown ?? [];
  document.body.classList.toggle("branching", Boolean(branch));
  showForm(branch);
  $("#view").innerHTML = branch?.html ?? "";
  $("#source").textContent = branch?.source ?? "";
  $("#download").href = api.address(`branches/${shown.at(-1)}/trace`);
  say(branch ? "Click a token to change it." : "");

  $("#explanation").innerHTML = branch?.explanation?.html ?? "";
  $("#explain").reset();
  for (const [name, value] of Object.entries({ ...branch?.explanation?.question, ...recall(questionKey()) })) {
    $("#explain").elements[name].value = value;
  }
}

async function showSelected() {
  const id = selected();
  const outcome = id ? await api.get(`branches/${encodeURIComponent(id)}`).catch((error) => error) : null;
  const { branches, ...choices } = await api.get("branches");
  if (id !== selected()) return; // the user has moved on
  offer(choices);
  drawTree(branches, id);
  display(outcome instanceof Error ? null : outcome);
  $("#error").hidden = true;
  if (outcome instanceof Error) throw outcome;
  if (id) ($("#view .world:last-child .fork") ?? $("#view .world"))?.scrollIntoView({ block: "nearest" });
  else $("#order").elements.prompt.focus();
}

async function start() {
  const beginsWithList = new URLSearchParams(location.search).has("open");
  // Addresses must differ only after the #, or Back would not be heard.
  if (beginsWithList) history.replaceState(null, "", api.pageFor(selected()));
  await showSelected();
  const edit = unfinishedEdit();
  if (edit) await editStep(edit.branch, edit.step);
  else if (beginsWithList && !selected()) await browse();
}

// Leaving a branch ends what was going on there. A generation keeps its text so far.
async function navigate() {
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  if (!jobs.isBusy()) return showSelected();
  hasMovedOn = true;
  await jobs.cancel();
}

// `finish` takes the job's last event, unless the user has gone elsewhere. `next` finds what gets the focus then.
async function work(path, asked, doing, finish, next) {
  hasMovedOn = false;
  try {
    await jobs.run(path, asked, doing, (done) => hasMovedOn || finish(done));
  } finally {
    if (hasMovedOn) await showSelected();
    else next().focus();
  }
}

async function grow(asked) {
  if (jobs.isBusy()) return;
  let isStored = false;
  const finish = async (done) => {
    if (!done) return say("Cancelled. Nothing was stored.");
    isStored = true;
    if (!asked.edit && !asked.token) forgetDraft();
    history.pushState(null, "", api.pageFor(done.branch));
    await showSelected();
  };
  const next = () => (isStored && $('#view .world:last-child [tabindex="0"]')) || $("#submit");
  jobs.showLiveView(document.querySelectorAll("#view .text")[shown.indexOf(asked.parent)]);
  await work("branches", asked, "Generating…", finish, next);
}

async function submit(event) {
  event.preventDefault();
  const asked = order();
  if (event.submitter === $("#fresh")) asked.seed = crypto.getRandomValues(new Uint32Array(1))[0];
  await grow(asked);
}

// The server keeps the result with its branch, so it is there whenever the branch is shown.
async function explain(event) {
  event.preventDefault();
  if (jobs.isBusy()) return;
  const question = Object.fromEntries(new FormData(event.target));
  let isStored = false;
  const finish = (done) => {
    if (!done) return say("Explain was cancelled before it began.");
    isStored = true;
    // The page jumps to the result. As after any jump, Back returns to where the reader was.
    if (!history.state?.isExplanation) history.pushState({ isExplanation: true }, "");
    $("#explanation").innerHTML = done.html;
    say(done.cancelled ? "Explain was cancelled." : "Click a token to change it.");
  };
  const next = () => $(isStored ? "#explanation" : "#explain button");
  await work(`branches/${shown.at(-1)}/explanation`, question, "Trying other tokens…", finish, next);
}

async function editStep(parent, step) {
  const edit = await chooseEdit(parent, step);
  if (edit) await grow({ parent, edit });
}

async function chooseToken(event) {
  const isChosen = event.type === "click" || event.key === "Enter" || event.key === " ";
  if (!isChosen || !event.target.matches(".tok")) return;
  event.preventDefault();
  const isLeftText = event.target.closest("#view .world:first-child");
  await editStep(isLeftText ? shown[0] : shown.at(-1), event.target.dataset.step);
}

async function openRival(event) {
  const rival = event.target.closest("[data-rival]")?.dataset;
  if (rival) await grow({ parent: shown.at(-1), token: [Number(rival.step), Number(rival.rival)] });
}

async function remove() {
  if (!confirm("Delete this branch and its trace? Its own branches stay.")) return;
  await api.remove(shown.at(-1));
  history.replaceState(null, "", api.pageFor(shown.at(-2) ?? ""));
  await showSelected();
}

$("#order").addEventListener("submit", reporting(submit));
$("#explain").addEventListener("submit", reporting(explain));
$("#explain").addEventListener("input", ({ target }) => remember(questionKey(), { [target.name]: target.value }));
for (const texts of [$("#view"), $("#explanation")]) {
  texts.addEventListener("click", reporting(chooseToken));
  texts.addEventListener("keydown", reporting(chooseToken));
}
$("#explanation").addEventListener("click", reporting(openRival));
$("#delete").addEventListener("click", reporting(remove));
$("#cancel").addEventListener("click", reporting(jobs.cancel));
addEventListener("keydown", reporting((event) => event.key === "Escape" && jobs.cancel()));
addEventListener("hashchange", reporting(navigate));
reporting(start)();
