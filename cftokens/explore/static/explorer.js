// The page. The selected branch is in the address, so every tab has its own and Back walks the history.

import * as api from "./api.js";
import { chooseEdit } from "./rivals.js";
import { drawTree } from "./tree.js";

const $ = (selector) => document.querySelector(selector);
const form = $("#order");
const selected = () => location.hash.slice(1);

let namedQuantizations = new Map();
let shown = []; // the branches in view, left to right
let job = null;

// Wraps what a user sets off, so that its failure appears in the page.
function reporting(action) {
  return async (event) => {
    try {
      await action(event);
    } catch (error) {
      Object.assign($("#error"), { textContent: error.message, hidden: false });
    }
  };
}

function say(status) {
  $("#status").textContent = status;
}

function offerModels(models) {
  namedQuantizations = new Map(models);
  form.elements.model.replaceChildren(...models.map(([name]) => new Option(name, name)));
  useNamedQuantization();
}

function useNamedQuantization() {
  form.elements.quantization.value = namedQuantizations.get(form.elements.model.value);
}

function fillForm(settings) {
  for (const [name, value] of Object.entries(settings)) form.elements[name].value = value;
  if (!form.elements.model.value) form.elements.model.selectedIndex = 0;
}

async function showSelected() {
  const id = selected();
  const { models, branches } = await api.get("branches");
  if (!namedQuantizations.size) offerModels(models);
  drawTree(branches, id);
  const branch = id ? await api.get(`branches/${encodeURIComponent(id)}`) : null;
  if (id !== selected()) return; // the user has moved on

  shown = branch?.shown ?? [];
  document.body.classList.toggle("branching", Boolean(branch));
  form.elements.seed.disabled = Boolean(branch);
  $("#view").innerHTML = branch?.html ?? "";
  $("#submit").textContent = branch ? "Branch with these settings" : "Generate";
  $("#download").href = `/api/branches/${id}/trace`;
  $("#error").hidden = true;
  say(branch ? "Click a token to see its rivals." : "");
  if (branch) fillForm(branch.settings);
  else form.elements.prompt.select();
}

function setBusy(busy) {
  document.body.classList.toggle("busy", busy);
  $("#fields").disabled = $("#branches").inert = busy;
  $("#cancel").hidden = $("#live").hidden = !busy;
}

function prepareLiveView(parent) {
  $("#original").hidden = !parent;
  $("#original .line").textContent = document.querySelectorAll("#view .text")[shown.indexOf(parent)]?.textContent;
  $("#arriving").classList.toggle("second", Boolean(parent));
  $("#arriving .role").textContent = parent ? "Counterfactual" : "Factual";
  $("#arriving .line").textContent = "";
}

// Shows a generation as it comes. Resolves to the new branch, or to null if it was cancelled before it had any text.
async function follow(events) {
  for await (const event of events) {
    job = event.job ?? job;
    switch (event.type) {
      case "waiting":
        say("Waiting for another generation to finish…");
        break;
      case "started":
        say("Preparing the model…");
        break;
      case "text":
        if (!$("#arriving .line").hasChildNodes()) say("Generating…");
        $("#arriving .line").append(event.text);
        break;
      case "done":
        return event.branch;
      case "cancelled":
        return null;
      case "error":
        throw new Error(event.message);
    }
  }
}

async function grow(order) {
  let branch = null;
  $("#error").hidden = true;
  prepareLiveView(order.parent);
  setBusy(true);
  $("#cancel").focus();
  try {
    branch = await follow(api.grow(order));
    if (branch) {
      history.pushState(null, "", `#${branch}`);
      await showSelected();
    }
  } finally {
    job = null;
    setBusy(false);
    if (!branch) say("Nothing was stored.");
    const token = branch && $('#view .world:last-child [tabindex="0"]');
    (token ?? $("#submit")).focus({ preventScroll: true });
  }
}

async function submit(event) {
  event.preventDefault();
  const order = { ...Object.fromEntries(new FormData(form)), parent: shown.at(-1) };
  if (event.submitter === $("#fresh")) order.seed = crypto.getRandomValues(new Uint32Array(1))[0];
  await grow(order);
}

async function editToken(event) {
  const chosen = event.type === "click" || event.key === "Enter" || event.key === " ";
  if (!chosen || !event.target.matches(".tok")) return;
  event.preventDefault();
  const parent = event.target.closest(".second") ? shown[1] : shown[0];
  const edit = await chooseEdit(parent, event.target.dataset.step);
  if (edit) await grow({ parent, edit });
}

async function cancel() {
  if (!job) return;
  say("Cancelling…");
  await api.cancel(job);
}

form.addEventListener("submit", reporting(submit));
form.elements.model.addEventListener("change", useNamedQuantization);
form.elements.prompt.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
});
$("#view").addEventListener("click", reporting(editToken));
$("#view").addEventListener("keydown", reporting(editToken));
$("#cancel").addEventListener("click", reporting(cancel));
addEventListener("keydown", reporting((event) => event.key === "Escape" && cancel()));
addEventListener("hashchange", reporting(showSelected));
reporting(showSelected)();
