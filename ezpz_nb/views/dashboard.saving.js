// JupyterLab updates a cell's output only on the page that ran the cell. On any other, such as the same one
// after a reload, this puts each new picture into the notebook, so that the latest one is saved.

// For each of a cell's outputs, the id of its dashboard, or undefined if it is something else.
function dashboardIds(cell) {
  const ids = [];
  for (let index = 0; index < (cell.outputs?.length ?? 0); index++) {
    const html = cell.outputs.get(index).data["text/html"] ?? "";
    ids.push(/^<ezpz-dashboard data-id="(\w+)"/.exec(html)?.[1]);
  }
  return ids;
}

// Whether the cell's outputs are from before the execution that `state` belongs to.
function hasOldOutputs(cell, state) {
  if (cell.executionCount === null) return dashboardIds(cell).some(Boolean);
  return cell.executionCount !== state.number;
}

function putPicture(notebook, state, data, mayAdd) {
  const output = { output_type: "display_data", data, metadata: {} };
  const cells = Array.from(notebook.cells);
  let found = false;
  for (const cell of cells) {
    for (const [index, id] of dashboardIds(cell).entries()) {
      if (id !== state.id) continue;
      found = true;
      // An equal picture would only mark the notebook as changed.
      if (cell.outputs.get(index).data["text/html"] !== data["text/html"]) cell.outputs.set(index, output);
    }
  }
  if (found || !mayAdd) return;
  // The notebook was last saved before the chart came, so the picture has to be added.
  const cell = cells.find((each) => each.id === state.cell);
  if (!cell?.outputs) return;
  if (hasOldOutputs(cell, state)) cell.clearExecution(); // as running the cell did
  if (!cell.outputs.length) cell.trusted = true;
  cell.outputs.add(output);
}

// `states` gives this kernel's dashboards. Returns a function that stops the updates.
function updateSavedPictures(model, states) {
  const { kernel, context } = model.widget_manager ?? {};
  const fromOtherPages = () => {
    if (!kernel || !context?.model?.cells) return [];
    return states().filter((state) => state.page !== kernel.clientId);
  };
  const runningAtLoad = new Set();
  for (const state of fromOtherPages()) {
    if (state.running) runningAtLoad.add(state.id);
  }
  const shown = new Set(); // if one of these pictures is gone, the user has cleared it
  const put = (id, data) => {
    const state = fromOtherPages().find((each) => each.id === id);
    if (!state) return;
    const mayAdd = (state.running || runningAtLoad.has(id)) && !shown.has(id);
    putPicture(context.model, state, data, mayAdd);
    shown.add(id);
  };
  const listen = (_, { header, content }) => {
    if (header.msg_type === "display_data" || header.msg_type === "update_display_data") {
      put(content.transient?.display_id, content.data);
    }
  };
  kernel?.iopubMessage?.connect(listen);
  model.on("msg:custom", ({ pictures }) => {
    for (const [id, data] of Object.entries(pictures)) put(id, data);
  });
  // This asks for the pictures that the page has missed, and also tells the kernel that charts are live.
  model.send({ pictures: fromOtherPages().map((state) => state.id) });
  return () => kernel?.iopubMessage?.disconnect(listen);
}
