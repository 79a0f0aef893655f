import { LabIcon } from '@jupyterlab/ui-components';

/** Four ranks in a ring. */
export const ranksIcon = new LabIcon({
  name: 'ezpz-nb:ranks',
  svgstr: `<svg xmlns="http://www.w3.org/2000/svg" width="16" viewBox="0 0 24 24">
    <path class="jp-icon3" fill="#616161" d="M6 2a4 4 0 1 0 0 8 4 4 0 0 0 0-8zm12 0a4 4 0 1 0 0 8 4 4 0 0 0 0-8z
      M6 14a4 4 0 1 0 0 8 4 4 0 0 0 0-8zm12 0a4 4 0 1 0 0 8 4 4 0 0 0 0-8z
      M9 5v2h6V5zm0 12v2h6v-2zM5 9v6h2V9zm12 0v6h2V9z"/></svg>`
});
