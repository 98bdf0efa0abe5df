"use strict";
// Builds the form from /model, and shows the response of /explain. Text is never parsed as HTML.

const MODEL_TIMEOUT_MS = 10_000;
const SLOW_SCORING_MS = 10_000;
const SCORING_TIMEOUT_MS = 600_000;
const ROW_SECTIONS = ["measurements", "codes"];
const STATUS_MESSAGES = {
  408: "The chart took too long to send. Try again.",
  429: "The service is busy with other charts. Try again in a moment.",
  500: "The service could not score this chart. Tell whoever runs it.",
  503: "The language model is not available, so there is no result. Try again later.",
};
const UNREACHABLE = "The service does not answer. What you entered is kept: try again later.";

const $ = (selector, root = document) => root.querySelector(selector);
const selectAll = (selector, root = document) => [...root.querySelectorAll(selector)];
const getField = (row, name) => $(`[name=${name}]`, row);
const cloneTemplate = (selector) => $(selector).content.firstElementChild.cloneNode(true);
const isSameName = (first, second) => first.trim().toLowerCase() === second.trim().toLowerCase();

let model = null;
let pendingRequest = null;
let idCount = 0;
const filesByItem = new WeakMap();
const messagesByField = new Map();

/** A failure whose message is for the user. `problems` have the location of a field. */
class RequestError extends Error {
  constructor(message, problems = []) {
    super(message);
    this.problems = problems;
  }
}

async function sendRequest(path, signal, timeout, chart) {
  const token = $("#token").value.trim();
  const headers = { "Content-Type": "application/json" };
  if (token) headers.Authorization = `Bearer ${token}`;
  const options = chart ? { method: "POST", body: JSON.stringify(chart) } : {};
  const signals = [signal, AbortSignal.timeout(timeout)];
  const response = await fetch(path, { headers, signal: AbortSignal.any(signals), ...options });
  const [{ status }, text] = [response, await response.text()];
  $("#sign-in").hidden = status !== 401;
  if (response.ok) return text;
  if (status === 401) throw new RequestError(token ? "That is not this service's token." : "");
  if (status === 413) {
    const message = "The chart is too large. Remove an image, or choose a smaller file.";
    throw new RequestError(message, [{ location: ["images"], message }]);
  }
  if (status !== 422) throw new RequestError(STATUS_MESSAGES[status] ?? UNREACHABLE);
  const { detail, problems } = JSON.parse(text);
  throw new RequestError(detail, problems);
}

function showError(message) {
  $("#problem").textContent = message;
  $("#problem").hidden = !message;
}

function showFieldMessage(field, container, text) {
  const message = cloneTemplate("#message");
  message.id = `message-${++idCount}`;
  message.textContent = text;
  container.append(message);
  messagesByField.set(field, [...(messagesByField.get(field) ?? []), message]);
  field.setAttribute("aria-invalid", "true");
  field.setAttribute(
    "aria-describedby",
    messagesByField
      .get(field)
      .map(({ id }) => id)
      .join(" "),
  );
}

function clearFieldMessages(root) {
  for (const [field, messages] of messagesByField) {
    if (!root.contains(field)) continue;
    for (const message of messages) message.remove();
    field.removeAttribute("aria-invalid");
    field.removeAttribute("aria-describedby");
    messagesByField.delete(field);
  }
  if (!messagesByField.size) showError("");
}

/** Return the field at a problem's location, the element for its message, and its title. */
function locateField([section, key, name]) {
  if (section === "time") return [$("#time"), $("#time").closest(".field")];
  if (section === "notes") return [$("#note"), $("#notes")];
  if (section === "images") {
    const item = selectAll("#files li")[key];
    return [$("#xray"), item ?? $("#images"), filesByItem.get(item)?.name];
  }
  if (section === "variables") {
    const input = selectAll("#variables input").find(({ dataset }) => dataset.name === key);
    return [input, input?.closest(".field")];
  }
  const row = ROW_SECTIONS.includes(section) && listFilledRows(section)[key];
  if (!row) return [];
  const input = getField(row, name) ?? $("input", row);
  return [input, row, input.labels[0].textContent];
}

function showProblems({ message, problems }) {
  const unplaced = problems.length ? [] : [message];
  for (const problem of problems) {
    const [field, container, title] = locateField(problem.location);
    if (!field) unplaced.push(problem.message);
    else showFieldMessage(field, container, [title, problem.message].filter(Boolean).join(": "));
  }
  if (messagesByField.size) unplaced.unshift("Correct the marked fields to get a result.");
  showError(unplaced.join("\n"));
  const field = $("[aria-invalid]");
  field?.focus({ preventScroll: true });
  (messagesByField.get(field)?.[0] ?? $("#problem")).scrollIntoView({ block: "center" });
}

function setOptions(input, options) {
  const list =
    input.list ?? input.closest(".field").appendChild(document.createElement("datalist"));
  input.setAttribute("list", (list.id ||= `options-${++idCount}`));
  list.replaceChildren(...options);
}

function getSpelling(name, value) {
  const spellings = model.inputs.spellings[name] ?? {};
  return Object.hasOwn(spellings, value) ? spellings[value] : value;
}

function createVariableField(name, { kind, values }, value) {
  const field = cloneTemplate("#variable");
  const input = $("input", field);
  $("span", field).textContent = name.replaceAll("_", " ");
  input.dataset.name = name;
  input.value = value ?? "";
  if (kind !== "number")
    setOptions(
      input,
      values.map((text) => new Option(getSpelling(name, text))),
    );
  return field;
}

/** Offer the units of the row's test. What belonged to its previous test is replaced. */
function updateMeasurementRow(row) {
  const typedName = getField(row, "name").value;
  const tests = model.inputs.measurements;
  const name = Object.keys(tests).find((test) => isSameName(test, typedName)) ?? "";
  if (name === (row.dataset.test ?? "")) return;
  const units = name ? tests[name].map((unit) => getSpelling(name, unit)) : [];
  const unit = getField(row, "unit");
  if (row.dataset.test) unit.value = getField(row, "low").value = getField(row, "high").value = "";
  row.dataset.test = name;
  unit.value ||= units[0] ?? "";
  setOptions(
    unit,
    units.filter(Boolean).map((text) => new Option(text)),
  );
}

/** Fill in the kind and the description of the row's code, or clear those of its previous code. */
function updateCodeRow(row) {
  const typedCode = getField(row, "code").value;
  const matches = model.inputs.codes.filter(({ code }) => isSameName(code, typedCode));
  if (!matches.length && !row.dataset.code) return;
  row.dataset.code = matches[0]?.code ?? "";
  for (const name of ["kind", "description"]) {
    getField(row, name).value = (matches.length === 1 && matches[0][name]) || "";
  }
}

function removeItem(item, nextFocus) {
  clearFieldMessages(item.matches("li") ? $("#images") : item);
  item.remove();
  discardResult();
  nextFocus.focus();
}

function addRow(section) {
  const row = cloneTemplate(`#${section} template`);
  const updateRow = section === "codes" ? updateCodeRow : updateMeasurementRow;
  $("button", row).onclick = () => removeItem(row, $(`#${section} > button`));
  $("input", row).oninput = () => updateRow(row);
  $(`#${section} .rows`).append(row);
  return row;
}

function addFiles() {
  for (const file of $("#xray").files) {
    const item = cloneTemplate("#file");
    filesByItem.set(item, file);
    $("span", item).textContent = file.name;
    $("button", item).setAttribute("aria-label", `Remove ${file.name}`);
    $("button", item).onclick = () => removeItem(item, $("#xray"));
    $("#files").append(item);
  }
  $("#xray").value = "";
}

function resetForm() {
  discardResult();
  clearFieldMessages($("#form"));
  $("#files").replaceChildren();
  for (const section of ROW_SECTIONS) {
    $(`#${section} .rows`).replaceChildren();
    addRow(section);
  }
}

/** Build the form for the service's current model. Return whether it replaced another model. */
async function loadModel(signal) {
  const previous = model;
  model = JSON.parse(await sendRequest("model", signal, MODEL_TIMEOUT_MS));
  if (previous?.version === model.version) return false;
  const { modalities, variables, measurements, codes, requires_time } = model.inputs;
  $("h1").textContent = document.title = model.title;
  $("header .soft").textContent = `Model: ${model.name}, version ${model.version}.`;
  const isNumber = Object.values(model.kinds).every((kind) => kind === "regression");
  $("#score").textContent = isNumber ? "Show the estimate" : "Show the risk";
  for (const part of selectAll("fieldset")) part.hidden = !modalities.includes(part.id);
  $("#form").classList.toggle("timed", requires_time);
  const values = collectVariables();
  const fields = Object.entries(variables).filter(([name]) => !name.endsWith(" (second number)"));
  $("#variables .fields").replaceChildren(
    ...fields.map(([name, variable]) => createVariableField(name, variable, values[name])),
  );
  $("#tests").replaceChildren(...Object.keys(measurements).map((name) => new Option(name)));
  $("#known-codes").replaceChildren(
    ...codes.map(({ code, kind, description }) => new Option(description ?? kind ?? code, code)),
  );
  $("#form").hidden = false;
  return previous !== null;
}

function readImage(item, index) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    const message = "This file can no longer be opened. Remove it, and choose it again.";
    reader.onload = () => resolve({ data: reader.result.split(",")[1] ?? "" });
    reader.onerror = () =>
      reject(new RequestError(message, [{ location: ["images", index], message }]));
    reader.readAsDataURL(filesByItem.get(item));
  });
}

const listFilledInputs = (root) =>
  selectAll("input", root).filter((input) => input.checkVisibility() && input.value.trim());
const listFilledRows = (section) =>
  selectAll(`#${section} .row`).filter((row) => listFilledInputs(row).length);
const collectVariables = () =>
  Object.fromEntries(listFilledInputs($("#variables")).map((x) => [x.dataset.name, x.value]));

function collectRows(section, required) {
  return listFilledRows(section).map((row) => ({
    ...required,
    ...Object.fromEntries(listFilledInputs(row).map(({ name, value }) => [name, value])),
  }));
}

/** Give `chart` and its rows their times as offsets. A row without one is known now. */
function addTimes(chart) {
  const problems = [];
  const formatHours = (text, location) => {
    const hours = text.trim().replace(",", ".");
    if (!/^-?\d{1,5}(\.\d+)?$/.test(hours)) {
      problems.push({
        location,
        message: "Enter the hours since the encounter's start, such as 17.",
      });
    }
    return `${hours}h`;
  };
  chart.time = formatHours($("#time").value, ["time"]);
  for (const section of ["notes", ...ROW_SECTIONS, "images"]) {
    chart[section].forEach((row, index) => {
      row.time = row.time ? formatHours(row.time, [section, index, "time"]) : chart.time;
    });
  }
  if (problems.length) throw new RequestError("", problems);
}

async function collectChart() {
  const text = $("#notes").hidden ? "" : $("#note").value;
  const chart = {
    variables: collectVariables(),
    notes: text.trim() ? [{ text }] : [],
    measurements: collectRows("measurements", { name: "", value: "" }),
    codes: collectRows("codes", { code: "" }),
    images: await Promise.all(selectAll("#images:not([hidden]) li").map(readImage)),
  };
  if (model.inputs.requires_time) addTimes(chart);
  return chart;
}

// An edit discards the result, so that a risk is never shown beside another chart.
function discardResult() {
  pendingRequest?.abort();
  $("#result").replaceChildren();
}

async function showRisk(signal) {
  const isNewModel = await loadModel(signal);
  const chart = await collectChart();
  const html = await sendRequest("explain?strict=true", signal, SCORING_TIMEOUT_MS, chart);
  const page = new DOMParser().parseFromString(html, "text/html");
  if (isNewModel) $("#result").append(cloneTemplate("#new-model"));
  $("#result").append(...selectAll("style, header .notice, main > *", page));
  $("#result").focus({ preventScroll: true });
  $("#result").scrollIntoView();
}

/** Run `action` in place of any pending one, with a status and a button to cancel it. */
async function runRequest(action, status) {
  discardResult();
  clearFieldMessages($("#form"));
  const request = (pendingRequest = new AbortController());
  const showSlowStatus = () => {
    $("#status").textContent = "The service has not answered yet. You can wait, or cancel.";
  };
  const timer = setTimeout(showSlowStatus, SLOW_SCORING_MS);
  $("#status").textContent = status;
  $("#cancel").hidden = false;
  try {
    await action(request.signal);
  } catch (error) {
    if (!request.signal.aborted) {
      showProblems(error instanceof RequestError ? error : new RequestError(UNREACHABLE));
    }
  }
  clearTimeout(timer);
  if (pendingRequest !== request) return;
  $("#status").textContent = request.signal.aborted ? "Stopped, with no result." : "";
  $("#cancel").hidden = true;
  $("#retry").hidden = model !== null || !$("#sign-in").hidden;
}

function connect(event) {
  event?.preventDefault();
  runRequest(loadModel, "Connecting…");
}

for (const section of ROW_SECTIONS) {
  $(`#${section} > button`).onclick = () => $("input", addRow(section)).focus();
}
$("#xray").onchange = addFiles;
$("#cancel").onclick = () => {
  discardResult();
  $("#score").focus();
};
$("#form").oninput = ({ target }) => {
  discardResult();
  if (target === $("#xray")) return; // The message about an attached file still holds.
  // Another field of its row can cause a message, as a wrong unit makes a value implausible.
  clearFieldMessages(messagesByField.has(target) ? target : (target.closest(".row") ?? target));
};
$("#form").onreset = resetForm;
$("#form").onsubmit = (event) => {
  event.preventDefault();
  runRequest(showRisk, "Reading the chart…");
};
$("#sign-in").onsubmit = $("#retry").onclick = connect;
resetForm();
connect();
