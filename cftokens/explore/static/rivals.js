// The dialog that offers a token's rivals.

import { get } from "./api.js";
import { forget, recall, remember } from "./drafts.js";

const dialog = document.getElementById("rivals");
const OPEN_DIALOG = "open dialog";

// The branch and step whose dialog was open when the page was reloaded, if any.
export function unfinishedEdit() {
  const { address, ...place } = recall(OPEN_DIALOG);
  forget(OPEN_DIALOG);
  return address === location.hash ? place : null;
}

// Resolves to the edit that the user chose, or to null.
export async function chooseEdit(branch, step) {
  const place = `branches/${branch}/steps/${step}`;
  const address = location.hash;
  const { html } = await get(place);
  if (address !== location.hash || dialog.open) return null;
  dialog.innerHTML = html;
  const form = dialog.querySelector("form");
  const { own, space } = form.elements;
  // Texts come as JSON, because HTML would change their line endings.
  const edit = (text) => ({ at: Number(form.dataset.at), old: JSON.parse(form.dataset.old), new: text });
  const ownText = () => (space.checked && !own.value.startsWith(" ") ? " " : "") + own.value;

  own.value = recall(place).own ?? "";
  space.checked = recall(place).space ?? space.checked;
  form.oninput = () => remember(place, { own: own.value, space: space.checked });
  remember(OPEN_DIALOG, { address, branch, step });
  dialog.showModal();

  return new Promise((resolve) => {
    form.onsubmit = (event) => resolve(event.submitter.value === "own" ? edit(ownText()) : null);
    dialog.onclose = () => resolve(null);
    for (const button of form.querySelectorAll("[data-new]")) {
      button.onclick = () => {
        resolve(edit(JSON.parse(button.dataset.new)));
        dialog.close();
      };
    }
  }).finally(() => forget(OPEN_DIALOG));
}

dialog.addEventListener("keydown", (event) => {
  const stops = [...dialog.querySelectorAll("[data-new], [name=own]")];
  const step = { ArrowUp: -1, ArrowDown: 1 }[event.key];
  if (!step) return;
  event.preventDefault();
  stops[stops.indexOf(event.target) + step]?.focus();
});
