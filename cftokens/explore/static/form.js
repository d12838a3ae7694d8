// The form. For a branch it starts with that branch's settings, and only what the user changes is sent.

import { $ } from "./dom.js";
import { forget, recall, remember } from "./drafts.js";

const form = $("#order");
const fields = form.elements;

let namedQuantizations = new Map(); // by model: the one that it was named with at the explorer's start
let couplings = [];
let branch = null; // null for a new prompt
let madeWith = {}; // the fields' values before anything was typed

const draftKey = () => `draft ${branch?.shown.at(-1) ?? ""}`;

function values() {
  const named = [...form.querySelectorAll("[name]")];
  return Object.fromEntries(named.map((field) => [field.name, field.type === "checkbox" ? field.checked : field.value]));
}

function fill(settings) {
  for (const [name, value] of Object.entries(settings)) {
    const field = fields[name];
    const isOffered = !field.options || [...field.options].some((option) => option.value === value);
    if (isOffered) field[field.type === "checkbox" ? "checked" : "value"] = value;
  }
}

// A branch's own choice is listed too, even if the explorer cannot offer it to others.
function list(field, offered, own) {
  const names = new Set(own ? [...offered, own] : offered);
  field.replaceChildren(...[...names].map((name) => new Option(name, name)));
}

function changes() {
  return Object.fromEntries(Object.entries(values()).filter(([name, value]) => value !== madeWith[name]));
}

function markUnsentChanges() {
  const changed = branch ? changes() : {};
  for (const field of form.querySelectorAll("[name]")) field.classList.toggle("unsent", field.name in changed);
  $("#unsent").hidden = Object.keys(changed).length === 0;
}

export function offer(choices) {
  namedQuantizations = new Map(choices.models);
  couplings = choices.couplings;
}

export function showForm(shownBranch) {
  branch = shownBranch;
  form.reset();
  list(fields.model, namedQuantizations.keys(), branch?.settings.model);
  list(fields.coupling, couplings, branch?.settings.coupling);
  fill(branch?.settings ?? { quantization: namedQuantizations.get(fields.model.value) });
  madeWith = values();
  fill(recall(draftKey()));
  markUnsentChanges();

  fields.prompt.required = !branch;
  fields.seed.disabled = Boolean(branch);
  $("#constraint").hidden = !branch?.constrained;
  $("#more").open = [...$("#more").querySelectorAll("textarea")].some((field) => field.value);
  $("#submit").textContent = branch ? "Branch with these settings" : "Generate";
}

// What to ask the server for.
export function order() {
  if (!branch) return values();
  const changed = changes();
  if ("model" in changed) changed.quantization = fields.quantization.value;
  return { ...changed, parent: branch.shown.at(-1) };
}

export function forgetDraft() {
  forget(draftKey());
}

form.addEventListener("input", ({ target }) => {
  if (target === fields.model) fill({ quantization: namedQuantizations.get(target.value) ?? madeWith.quantization });
  forgetDraft();
  remember(draftKey(), changes());
  markUnsentChanges();
});
form.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
});
$("#discard").addEventListener("click", () => {
  forgetDraft();
  showForm(branch);
  $("#submit").focus();
});
